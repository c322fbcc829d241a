# GRPO on GSM8K (Cobbe et al., 2021; MIT licence), on eight GPUs. Its memory settings are planned for the cards.
# It has not been run on GPUs. On fewer of them, `kuberl run` fits the roles to the machine.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: gsm8k
spec:
  model:
    name: Qwen/Qwen2.5-1.5B-Instruct
  tasks:
    - name: gsm8k
      data: {hub: openai/gsm8k, subset: main, promptField: question, maxPromptTokens: 512}
      systemPrompt: &instruction Solve the problem step by step, and put the final number in \boxed{}.
      rewards: [{builtin: math}]
  evaluation:
    everySteps: 25
    tasks:
      - name: gsm8k-test
        data: {hub: openai/gsm8k, subset: main, split: test, promptField: question, maxPromptTokens: 512}
        systemPrompt: *instruction
        rewards: [{builtin: math}]
  algorithm: {name: grpo, groupSize: 8, groupsPerStep: 64, maxStaleness: 1}
  sampling: {temperature: 1, maxNewTokens: 1024}
  training:
    steps: 300
    learningRate: 2e-6
    warmupSteps: 10
  checkpoint: {everySteps: 50, keep: 2}
  trainer: {gpus: 2}
  broadcast: {gpus: 1}
  rollout: {replicas: 5, gpus: 1}
