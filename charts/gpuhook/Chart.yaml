apiVersion: v2
name: gpuhook
description: Gives pods exactly the GPUs they were allocated, without NVIDIA's Container Toolkit
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">= 1.25.0-0"
