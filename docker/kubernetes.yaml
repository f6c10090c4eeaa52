# One numd a GPU. Each has its own clients and its own volume, and is numd-N.numd:7878.
# docs/operate/containers.md says how to make the secret numd-clients.
apiVersion: v1
kind: Service
metadata:
  name: numd
  labels: {app.kubernetes.io/name: numd}
spec:
  clusterIP: None
  # A client has only one daemon, whose name should not vanish while it restores.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: numd}
  ports:
    - {name: http, port: 7878, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: numd
  labels: {app.kubernetes.io/name: numd}
spec:
  serviceName: numd
  replicas: 2
  podManagementPolicy: Parallel # no daemon knows of another
  updateStrategy: {type: OnDelete} # a restart interrupts every trainer, so you choose its time
  selector:
    matchLabels: {app.kubernetes.io/name: numd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: numd}
    spec:
      # A stop finishes the queues and writes every client's snapshot. A full card takes eleven
      # minutes at 125 MiB/s.
      terminationGracePeriodSeconds: 1800
      automountServiceAccountToken: false
      enableServiceLinks: false # they would be NUMD_ variables, which are settings
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: numd
          image: numd:cuda # replace with where you pushed it
          env:
            - {name: NUMD_CONFIG, value: /etc/numd/clients.json}
          ports:
            - {name: http, containerPort: 7878}
          resources:
            requests: {cpu: "2", memory: 32Gi}
            # numd takes a quarter of the memory limit as --host-memory, and gives checkpoints three
            # quarters of that. A live run holds up to three, so allow 16 times the size of one.
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          # Nothing answers until the snapshots are restored: this allows an hour.
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 4
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/numd}
            - {name: clients, mountPath: /etc/numd, readOnly: true}
      volumes:
        - name: clients
          secret: {secretName: numd-clients, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 160Gi} # twice the card's memory: a save is written beside the old one
