# Two pods under Kubeflow Trainer 2. See docs/guides/kubernetes.md.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: resil
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 20  # A notice counts as one too.
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120
                  volumes:
                    - name: shared-memory
                      emptyDir:
                        medium: Memory
                  containers:
                    - name: node
                      image: my-training-image  # It has train.py, and resil with its s3 extra.
                      command:  # With no shell in between, resil gets the pod's SIGTERM.
                        - resil
                        - launch
                        - --auto-resume
                        - --checkpoint-dir=s3://bucket/run-7
                        - --grace=110s
                        - train.py
                      volumeMounts:
                        - name: shared-memory
                          mountPath: /dev/shm
                      envFrom:
                        - secretRef:
                            name: training-secrets  # It holds the store's credentials, and RESIL_NOTIFY.
                      terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: run-7
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: resil
  trainer:
    numNodes: 2
