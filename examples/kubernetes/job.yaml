# A joint job of four pods. docs/launching.md explains it. Put in your image, and then:
#
#   sed "s|token: \"\"|token: \"$(head -c 32 /dev/urandom | base64)\"|" job.yaml | kubectl apply -f -
apiVersion: v1
kind: Secret
metadata:
  name: allreduce
stringData:
  token: "" # left empty, the job refuses to start
---
# Gives pod N the name allreduce-N.allreduce.
apiVersion: v1
kind: Service
metadata:
  name: allreduce
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: allreduce
---
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
spec:
  completionMode: Indexed
  completions: 4 # these two and KVLANE_WORKERS must be equal
  parallelism: 4
  backoffLimit: 0 # when one worker fails, all do
  template:
    spec:
      subdomain: allreduce
      restartPolicy: Never
      enableServiceLinks: false
      containers:
        - name: worker
          image: your-image
          command: [allreduce]
          env:
            - name: KVLANE_SCHEDULER
              value: allreduce-0.allreduce:9091
            - name: KVLANE_WORKERS
              value: "4"
            - name: KVLANE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: KVLANE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: allreduce
                  key: token
            - name: KVLANE_START_TIMEOUT # long enough for every node to pull the image
              value: "1800"
            - name: KVLANE_LOG
              value: info
          # For RDMA, with the name that your device plugin gives to its resource:
          # securityContext: {capabilities: {add: [IPC_LOCK]}}
          # resources: {limits: {rdma/hca: 1}}
