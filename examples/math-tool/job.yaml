# GSM8K (Cobbe et al., 2021; MIT licence) with a Python tool, for four GPUs. It has not been run on GPUs.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: math-tool
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  tasks:
    - name: gsm8k
      data: {hub: openai/gsm8k, subset: main, promptField: question}
      systemPrompt: Use the python tool for any arithmetic, and put the final number in \boxed{}.
      tools: [{builtin: python, maxOutputTokens: 256}]
      maxTurns: 4
      rewards: [{builtin: math}]
  sampling: {maxNewTokens: 512, maxResponseTokens: 2048}
  training: {steps: 200, learningRate: 2e-6}
  sandbox:
    limits: {seconds: 5}
  trainer: {gpus: 2}
  rollout: {replicas: 2, gpus: 1}
