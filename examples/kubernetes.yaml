# A follower that trains on each day as it arrives, and servers that take up each model that it publishes.
# Put in your image, your buckets, and a service account that may reach them. Make the servers' token first:
#
#     kubectl create secret generic clicks --from-literal token="$(openssl rand -hex 32)"
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clicks-train
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: clicks-train}
  template:
    metadata:
      labels: {app: clicks-train}
    spec:
      serviceAccountName: clicks
      securityContext: {runAsNonRoot: true}
      terminationGracePeriodSeconds: 300  # Time to save, after SIGTERM.
      containers:
        - name: train
          image: YOUR-IMAGE
          args: [train, "s3://logs/{day}/part-*", --days, "2026-01-01", --follow, --out, "s3://models/clicks"]
          resources:
            limits: {cpu: "8", memory: 32Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clicks-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: clicks-serve}
  template:
    metadata:
      labels: {app: clicks-serve}
    spec:
      serviceAccountName: clicks
      securityContext: {runAsNonRoot: true}
      containers:
        - name: serve
          image: YOUR-IMAGE
          # Without TLS, so something in front must end it. Or mount a certificate, and give --tls-cert and --tls-key.
          args: [serve, "s3://models/clicks", --listen, "0.0.0.0:8000", --insecure]
          env:
            - name: SPARSELOOM_TOKEN
              valueFrom:
                secretKeyRef: {name: clicks, key: token}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
          resources:
            limits: {cpu: "2", memory: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: clicks
spec:
  selector: {app: clicks-serve}
  ports:
    - port: 8000
