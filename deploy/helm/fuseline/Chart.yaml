apiVersion: v2
name: fuseline
description: An inference service that compiles ONNX models into fused kernels for any OpenCL device
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
