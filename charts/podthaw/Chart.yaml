apiVersion: v2
name: podthaw
description: What a Kubernetes pod uses, down to the thread, and why it will not terminate
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
