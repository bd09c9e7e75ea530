apiVersion: v2
name: temper
description: A controller and GPU workers that fine-tune Hugging Face language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
