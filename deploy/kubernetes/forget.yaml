# Erases one tenant on every engine pod, and prints the receipts. docs/kubernetes.md has the steps.
apiVersion: batch/v1
kind: Job
metadata:
  name: kvscrub-forget
spec:
  # The command retries a refusal by itself. A second pod's receipts would leave out what the first
  # had erased.
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: forget
          # The engines' image. The command needs no GPU.
          image: registry.example.com/vllm-kvscrub:latest
          command: [kvscrub, forget, --salt-env=TENANT_SALT, --abort, --timeout=300, --json]
          # The headless service of the Helm release named vllm.
          args: ["vllm-engines:8000"]
          env:
            - name: TENANT_SALT
              valueFrom:
                secretKeyRef: {name: kvscrub-forget, key: salt}
            - name: KVSCRUB_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: kvscrub, key: admin-key}
            # Only for engines that have an API key.
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: kvscrub, key: api-key, optional: true}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
