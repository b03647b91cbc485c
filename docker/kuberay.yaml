# A Ray cluster for the KubeRay operator. It needs the Secret `tunefleet`, with the keys `ray-token` and `store`,
# and the images under names that your cluster can pull. See docs/containers.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tunefleet
spec:
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
      disable-usage-stats: "true"
    template:
      metadata:
        labels: &labels {app: tunefleet}
      spec:
        automountServiceAccountToken: false
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001}
        containers:
          - name: head
            image: tunefleet:cpu
            env:
              - &mode {name: RAY_AUTH_MODE, value: token}
              - &token
                name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: tunefleet, key: ray-token}
              - name: TUNEFLEET_STORE
                valueFrom:
                  secretKeyRef: {name: tunefleet, key: store}
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: cuda
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: *labels
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: worker
              image: tunefleet:cuda
              env: [*mode, *token]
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
