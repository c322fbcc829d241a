# A verifiers environment, trained as it stands. It needs no GPU. Its pins clash with KubeRL's, so first, in this folder:
#   python -m venv .venv && .venv/bin/pip install verifiers==0.4.0
# For another taskset, install it there, name it in the command, and write its rows as play.py says.
apiVersion: kuberl.dev/v1alpha1
kind: RLJob
metadata:
  name: verifiers
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
  tasks:
    - name: higher-lower
      data: {path: rows.jsonl}
      agent: {command: [.venv/bin/python, play.py, higher_lower]}
      maxTurns: 3
  algorithm: {groupSize: 4, groupsPerStep: 2}
  sampling: {maxNewTokens: 12}
  training: {steps: 10, learningRate: 3e-6}
  code: {include: [higher_lower.py, plain_chat.py]}
  environment: {maxEpisodes: 8}
