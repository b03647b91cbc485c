# Submits the sweep to the cluster of docker/kuberay.yaml, and keeps the report and the table on a volume. First:
#   kubectl create configmap tunefleet-nightly --from-file=nightly.toml --from-file=shapes.csv
# Add your workloads' files to it in the same way. The sweep runs on the head, so set TUNEFLEET_WEBHOOK there.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tunefleet-nightly
spec:
  schedule: "0 1 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # A retry would hide exit 4, since a regression is reported once.
      activeDeadlineSeconds: 5400 # somewhat over the file's budget
      template:
        metadata:
          labels: {app: tunefleet} # lets it through the cluster's network policy
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: sweep
              image: tunefleet:cpu
              command:
                - sh
                - -c
                - |
                  mkdir night && cp -L /nightly/* night && cd night || exit
                  tunefleet submit --address http://tunefleet-head-svc:8265 sweep nightly.toml &
                  # At the deadline, this stops the job on the cluster too.
                  trap 'kill $!; wait $!; exit 143' TERM
                  wait $!
                  code=$?
                  tunefleet report -o /results/report.html
                  tunefleet export -o /results/tuned.json
                  exit $code
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: tunefleet, key: ray-token}
                - name: TUNEFLEET_STORE
                  valueFrom:
                    secretKeyRef: {name: tunefleet, key: store}
              volumeMounts:
                - {name: nightly, mountPath: /nightly}
                - {name: results, mountPath: /results}
          volumes:
            - {name: nightly, configMap: {name: tunefleet-nightly}}
            - {name: results, persistentVolumeClaim: {claimName: tunefleet-results}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tunefleet-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
