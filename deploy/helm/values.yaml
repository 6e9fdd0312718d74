# Adds kvscrub to vLLM's production-stack chart. Give this file beside the one with your models, as
# docs/kubernetes.md shows. Helm replaces a list instead of merging it, so if you already have
# servingEngineSpec.env or extraObjects, move your entries here.
servingEngineSpec:
  env:
    # To roll back, change this to "off", in quotes, and nothing else.
    - name: KVSCRUB_MODE
      value: "allocate"
    - name: KVSCRUB_STRICT
      value: "on"
    # This turns on the routes, and turns off every plugin that it does not list. If your image has
    # other plugins, add them. `kvscrub info` in a pod names them under "Dropped".
    - name: VLLM_PLUGINS
      value: "kvscrub,kvscrub_routes,lora_filesystem_resolver"
    - name: KVSCRUB_ADMIN_KEY
      valueFrom:
        secretKeyRef: {name: kvscrub, key: admin-key}

  # The start-up and liveness probes stay on vLLM's /health.
  readinessProbe:
    httpGet:
      path: /kvscrub/ready

# The chart does not know these. The templates in extraObjects read them.
kvscrub:
  # Give the files with --set-file. Each object is left out while its value is empty.
  rules: ""
  dashboard: ""
  # The Helm release of your kube-prometheus-stack, if it is not the one inside this chart.
  prometheusRelease: ""

extraObjects:
  # One name that resolves to every engine pod of every model. It has none of the chart's labels,
  # because the chart's ServiceMonitor would then scrape each pod twice.
  - |
    apiVersion: v1
    kind: Service
    metadata:
      name: {{ .Release.Name }}-engines
      namespace: {{ .Release.Namespace }}
    spec:
      clusterIP: None
      # A pod that is not ready still holds data, so an erasure must reach it or report it.
      publishNotReadyAddresses: true
      selector:
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
        app.kubernetes.io/component: serving-engine
      ports:
        - name: http
          port: {{ .Values.servingEngineSpec.containerPort }}
  - |
    {{- if .Values.kvscrub.rules }}
    apiVersion: monitoring.coreos.com/v1
    kind: PrometheusRule
    metadata:
      name: {{ .Release.Name }}-kvscrub
      namespace: {{ .Release.Namespace }}
      labels:
        release: {{ .Values.kvscrub.prometheusRelease | default .Release.Name | quote }}
    spec:
      {{- .Values.kvscrub.rules | nindent 2 }}
    {{- end }}
  - |
    {{- if .Values.kvscrub.dashboard }}
    apiVersion: v1
    kind: ConfigMap
    metadata:
      name: {{ .Release.Name }}-kvscrub-dashboard
      namespace: {{ .Release.Namespace }}
      labels:
        {{- .Values.grafanaDashboards.labels | toYaml | nindent 4 }}
    data:
      kvscrub.json: {{ .Values.kvscrub.dashboard | toJson }}
    {{- end }}
