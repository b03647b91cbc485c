# A Ray cluster for KubeRay 1.6 or later, with no GPU node until a job asks for one. It needs the Secret `tunefleet`,
# with the keys `auth_token` and `store`, and the images under names that your cluster can pull.
# See docs/containers.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tunefleet
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: tunefleet} # gives the token to every container, the autoscaler's too
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2 # The first version ignores which model a job asks for.
    idleTimeoutSeconds: 60
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
      disable-usage-stats: "true"
    template:
      metadata:
        labels: &labels {app: tunefleet}
      spec:
        automountServiceAccountToken: true # The autoscaler adds pods through Kubernetes' API.
        restartPolicy: Never # as the autoscaler requires
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001}
        containers:
          - name: head
            image: tunefleet:cpu
            env:
              - name: TUNEFLEET_STORE
                valueFrom:
                  secretKeyRef: {name: tunefleet, key: store}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: cuda
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: *labels
        spec:
          automountServiceAccountToken: false
          restartPolicy: Never
          securityContext: *user
          containers:
            - name: worker
              image: tunefleet:cuda
              resources:
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
---
# Only the cluster's own pods and the operator may connect. `kubectl port-forward` still works.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tunefleet
spec:
  podSelector:
    matchLabels: {app: tunefleet}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tunefleet}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
