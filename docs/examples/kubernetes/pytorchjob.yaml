# Two pods under Kubeflow's Training Operator. See docs/guides/kubernetes.md.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: run-7
spec:
  nprocPerNode: "1"
  pytorchReplicaSpecs:
    Master: &pod
      replicas: 1
      restartPolicy: ExitCode
      template:
        spec:
          terminationGracePeriodSeconds: 120
          volumes:
            - name: shared-memory
              emptyDir:
                medium: Memory
          containers:
            - name: pytorch
              image: my-training-image  # It has train.py, and resil with its s3 extra.
              command:  # With no shell in between, resil gets the pod's SIGTERM.
                - resil
                - launch
                - --auto-resume
                - --checkpoint-dir=s3://bucket/run-7
                - --grace=110s
                - --stopped-exit-code=143  # ExitCode retries only from 128 up.
                - train.py
              volumeMounts:
                - name: shared-memory
                  mountPath: /dev/shm
              envFrom:
                - secretRef:
                    name: training-secrets  # It holds the store's credentials, and RESIL_NOTIFY.
              terminationMessagePolicy: FallbackToLogsOnError
    Worker: *pod
