# Two pods that train as one job. See docs/guides/kubernetes.md.
apiVersion: v1
kind: Service
metadata:
  name: run-7
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: run-7
---
apiVersion: batch/v1
kind: Job
metadata:
  name: run-7
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 4
  podReplacementPolicy: Failed  # A new pod waits until the old one has saved.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
      - action: FailJob
        onExitCodes:
          operator: In
          values: [2]
  template:
    spec:
      subdomain: run-7
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
      containers:
        - name: train
          image: my-training-image  # It has train.py, and resil with its s3 extra.
          command:  # With no shell in between, resil gets the pod's SIGTERM.
            - resil
            - launch
            - --auto-resume
            - --checkpoint-dir=s3://bucket/run-7
            - --grace=110s
            - --stopped-exit-code=75  # A pod that has lost another is retried for free too.
            - train.py
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
          envFrom:
            - secretRef:
                name: training-secrets  # It holds the store's credentials, and RESIL_NOTIFY.
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: PET_NNODES  # Kubernetes does not tell a pod the number of completions.
              value: "2"
