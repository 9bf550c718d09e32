# Rungway on KubeRay. docs/guides/deployment.md says which image and which Secret it needs.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rungway
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
      object-store-memory: "100000000"
    template:
      spec:
        containers:
          - name: ray-head
            image: rungway:0.1.0
            ports:
              - {name: gcs-server, containerPort: 6379}
            env: &ray-access
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: rungway, key: RAY_AUTH_TOKEN}}
            resources:
              requests: {cpu: "1", memory: 2Gi}
              limits: {memory: 2Gi}
            readinessProbe: &head-probe
              exec: {command: [ray, health-check, "--address=127.0.0.1:6379"]}
              initialDelaySeconds: 10
              timeoutSeconds: 20
              failureThreshold: 12
            livenessProbe: *head-probe
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 16
      rayStartParams:
        object-store-memory: "100000000"
      template:
        spec:
          containers:
            - name: ray-worker
              image: rungway:0.1.0
              env: *ray-access
              envFrom:
                - secretRef: {name: rungway-storage}
              # A node offers its limits. For GPUs, add nvidia.com/gpu to them.
              resources:
                limits: {cpu: "4", memory: 16Gi}
              readinessProbe: &worker-probe
                exec: {command: [sh, -c, "grep -qsx raylet /proc/[0-9]*/comm"]}
                initialDelaySeconds: 10
                timeoutSeconds: 20
                failureThreshold: 12
              livenessProbe: *worker-probe
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rungway
spec:
  replicas: 1
  # While the old pod runs, a new one would be a standby, and never become ready.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: rungway}
  template:
    metadata:
      labels: {app: rungway}
    spec:
      # Kubernetes would set RUNGWAY_PORT and more, after the Service below.
      enableServiceLinks: false
      containers:
        - name: service
          image: rungway:0.1.0
          args: [rungway, serve, --host, 0.0.0.0]
          ports:
            - {name: http, containerPort: 8642}
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_ADDRESS, value: "rungway-head-svc:6379"}
            - {name: RUNGWAY_JOIN_RAY, value: "true"}
            - {name: RUNGWAY_ADVERTISE_URL, value: "http://rungway:8642"}
            - {name: RUNGWAY_LOG_FORMAT, value: json}
          envFrom:
            - secretRef: {name: rungway}
            - secretRef: {name: rungway-storage}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          readinessProbe:
            httpGet: {path: "/healthz?ready=true", port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            failureThreshold: 12
---
apiVersion: v1
kind: Service
metadata:
  name: rungway
spec:
  selector: {app: rungway}
  ports:
    - {name: http, port: 8642, targetPort: http}
