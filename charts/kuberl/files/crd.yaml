# Written by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rljobs.kuberl.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kuberl.dev
  scope: Namespaced
  names:
    kind: RLJob
    plural: rljobs
    singular: rljob
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.rollout.replicas
        statusReplicasPath: .status.rollouts
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Reward
      type: number
      jsonPath: .status.reward
    - name: Rollouts
      type: integer
      jsonPath: .status.rollouts
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A reinforcement-learning run of a language model.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z]([a-z0-9-]*[a-z0-9])?$
                maxLength: 40
          spec:
            description: What to train, and on what.
            type: object
            properties:
              model:
                description: The model to train.
                type: object
                properties:
                  name:
                    description: A Hugging Face model id, or a folder.
                    type: string
                    minLength: 1
                  from:
                    description: Or a checkpoint of another run, with that run's tokenizer
                      and chat template.
                    type: object
                    properties:
                      run:
                        description: A run folder, its URI, or the name of a run beside
                          this one.
                        type: string
                        minLength: 1
                      step:
                        description: 'The step of one of its checkpoints. Unset: the
                          newest.'
                        type: integer
                        minimum: 1
                      restore:
                        description: '`weights` starts at step 0. `all` branches the
                          run: its optimiser, journal and step come too.'
                        type: string
                        enum:
                        - weights
                        - all
                        default: weights
                    required:
                    - run
                  revision:
                    description: A branch, tag or commit of a hub model.
                    type: string
                    minLength: 1
                  dtype:
                    description: Of compute and serving. `auto` is bfloat16 on GPU
                      and float32 on CPU. Master weights are always float32.
                    type: string
                    enum:
                    - auto
                    - float32
                    - bfloat16
                    default: auto
                  chatTemplate:
                    description: A Jinja chat template, or a file that holds one,
                      in place of the model's own.
                    type: string
                    minLength: 1
                  templateArgs:
                    description: Variables for the chat template, such as `enable_thinking`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  toolParser:
                    description: 'How the model writes a tool call: `hermes`, `llama3`,
                      `qwen3-coder`, `glm`, `mistral`, `gpt-oss`, `gemma`, `deepseek`,
                      or a function of yours as `file.py:name`. `auto` goes by the
                      chat template.'
                    type: string
                    pattern: ^(auto|hermes|llama3|qwen3-coder|glm|mistral|gpt-oss|gemma|deepseek|.+:[A-Za-z_][A-Za-z0-9_]*)$
                    default: auto
                  processorArgs:
                    description: Keyword arguments for a vision-language model's processor,
                      such as `do_image_splitting` or `max_pixels`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  trainVision:
                    description: Whether the vision tower and its projector learn
                      too. With `lora` their linear layers get adapters.
                    type: boolean
                    default: false
                  trustRemoteCode:
                    description: Whether to run Python code that comes with the model.
                    type: boolean
                    default: false
                  lora:
                    description: Trains low-rank adapters, and leaves the model's
                      own weights as they are.
                    type: object
                    properties:
                      rank:
                        description: Of each adapter.
                        type: integer
                        minimum: 1
                        default: 16
                      alpha:
                        description: 'An adapter''s output is scaled by alpha / rank.
                          Unset: twice the rank.'
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                      targets:
                        description: 'Linear layers, by the end of their names, such
                          as `q_proj`. Unset: all but the head.'
                        type: array
                        items:
                          type: string
                          minLength: 1
                        default: []
                x-kubernetes-validations:
                - rule: '(has(self.name) ? 1 : 0) + (has(self.from) ? 1 : 0) == 1'
                  message: set exactly one of name, from
                - rule: self == oldSelf
                  message: cannot change once the job exists
              tasks:
                description: What to train on.
                type: array
                minItems: 1
                items:
                  type: object
                  properties:
                    name:
                      description: The task's name in metrics and the journal.
                      type: string
                      pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                      maxLength: 63
                    weight:
                      description: Its share of the groups drawn, relative to the
                        other tasks.
                      type: number
                      minimum: 0
                      exclusiveMinimum: true
                      default: 1.0
                    data:
                      description: Where its rows come from.
                      type: object
                      properties:
                        path:
                          description: 'JSONL, JSON, CSV, TSV or parquet, compressed
                            or not: a file, a folder, a glob or a URI.'
                          type: string
                          minLength: 1
                        encoding:
                          description: Of text files that are not UTF-8 or UTF-16,
                            such as `cp1252` or `gbk`.
                          type: string
                        hub:
                          description: A Hugging Face data set.
                          type: string
                          minLength: 1
                        python:
                          description: A function that yields rows. It must yield
                            the same rows every time.
                          type: string
                        reasoningGym:
                          description: A reasoning-gym task, such as `chain_sum`.
                          type: string
                          minLength: 1
                        args:
                          description: Keyword arguments for the `python` function,
                            or the configuration of the `reasoningGym` task.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          default: {}
                        subset:
                          description: The configuration of a `hub` data set.
                          type: string
                          minLength: 1
                        split:
                          description: The split of a `hub` data set.
                          type: string
                          minLength: 1
                          default: train
                        promptField:
                          description: 'The column that holds the prompt: a string
                            or a list of chat messages. Dots reach inside.'
                          type: string
                          minLength: 1
                          default: prompt
                        answerField:
                          description: 'The column that holds the label. Dots reach
                            inside. Unset: `answer`, else `reward_model.ground_truth`.'
                          type: string
                          minLength: 1
                        messagesField:
                          description: 'For `sft`: the column that holds a conversation.
                            A row without `messages` is its prompt and then its label.'
                          type: string
                          minLength: 1
                          default: messages
                        imageField:
                          description: 'The column with a row''s image or images.
                            Dots reach inside. Unset: `image`, else `images`. `""`:
                            none.'
                          type: string
                        limit:
                          description: Read only this many rows.
                          type: integer
                          minimum: 1
                        maxPromptTokens:
                          description: 'The longest prompt, after templating. Unset:
                            the model''s context less `sampling.maxNewTokens`. With
                            `sft` it is the longest row, and unset it is the whole
                            context.'
                          type: integer
                          minimum: 1
                        overlong:
                          description: What to do about a longer prompt.
                          type: string
                          enum:
                          - error
                          - skip
                          default: error
                        shuffle:
                          description: False draws rows in the file's order, in every
                            epoch.
                          type: boolean
                          default: true
                      x-kubernetes-validations:
                      - rule: has(self.hub) || (!has(self.subset) && self.split ==
                          'train')
                        message: subset and split have no effect without hub
                      - rule: '(has(self.path) ? 1 : 0) + (has(self.hub) ? 1 : 0)
                          + (has(self.python) ? 1 : 0) + (has(self.reasoningGym) ?
                          1 : 0) == 1'
                        message: set exactly one of path, hub, python, reasoningGym
                    systemPrompt:
                      description: A system message, for rows that have none of their
                        own.
                      type: string
                      minLength: 1
                    prefill:
                      description: Text that opens the first reply. It is not trained.
                      type: string
                      minLength: 1
                    rewards:
                      description: An episode's reward is the weighted sum of these,
                        plus what its environment or agent gives.
                      type: array
                      items:
                        type: object
                        properties:
                          builtin:
                            description: A built-in grader.
                            type: string
                            enum:
                            - math
                            - exact
                            - regex
                            - code
                          python:
                            description: A function of your own.
                            type: string
                          model:
                            description: 'A Hugging Face sequence classifier: an id,
                              or a folder.'
                            type: string
                            minLength: 1
                          judge:
                            description: A model that is asked for a score.
                            type: object
                            properties:
                              url:
                                description: An OpenAI-compatible API, such as `http://judge:8000/v1`.
                                type: string
                                pattern: ^https?://[^\s/]+\S*$
                              model:
                                description: The model to ask for.
                                type: string
                                minLength: 1
                              prompt:
                                description: What it is asked, with `{completion}`
                                  or `{conversation}`, and any of `{prompt}`, `{answer}`
                                  and `{images}`.
                                type: string
                                minLength: 1
                              apiKeyEnv:
                                description: The reward role's environment variable
                                  that holds the key.
                                type: string
                                minLength: 1
                              concurrency:
                                description: Requests in flight from each reward replica.
                                type: integer
                                minimum: 1
                                default: 16
                              range:
                                description: '`[lowest, highest]`. A score outside
                                  it is no score, and `8/10` or `80%` is put on this
                                  scale.'
                                type: array
                                minItems: 2
                                maxItems: 2
                                items:
                                  type: number
                            required:
                            - url
                            - model
                            - prompt
                          name:
                            description: 'The name of its score in metrics and the
                              journal. Unset: that of the grader or function.'
                            type: string
                            pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                            maxLength: 63
                          weight:
                            description: Its weight in the episode's reward. With
                              0 it is only measured.
                            type: number
                            default: 1.0
                          args:
                            description: Keyword arguments for the function. `regex`
                              takes `pattern`, and a judge further fields of its request.
                              A model takes `label`, `revision` and `trustRemoteCode`.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            default: {}
                          timeoutSeconds:
                            description: 'A grading that runs longer is killed and
                              scores 0; a judge is asked again. Unset: 10; for a judge
                              120, and for `code` the sandbox''s limit.'
                            type: number
                            minimum: 0
                            exclusiveMinimum: true
                        x-kubernetes-validations:
                        - rule: '(has(self.builtin) ? 1 : 0) + (has(self.python) ?
                            1 : 0) + (has(self.model) ? 1 : 0) + (has(self.judge)
                            ? 1 : 0) == 1'
                          message: set exactly one of builtin, python, model, judge
                      default: []
                    tools:
                      description: What the model may call.
                      type: array
                      items:
                        type: object
                        properties:
                          builtin:
                            description: Runs the model's code in the sandbox.
                            type: string
                            enum:
                            - python
                            - shell
                          python:
                            description: A typed function with a docstring.
                            type: string
                          mcp:
                            description: 'An MCP server: a URL, a `file.py`, or a
                              command. All of its tools are offered.'
                            type: string
                            minLength: 1
                          name:
                            description: What the model calls it. With `mcp`, the
                              one tool to offer.
                            type: string
                            pattern: ^[A-Za-z0-9_-]+$
                            maxLength: 64
                          args:
                            description: Arguments that are fixed, and that the model
                              does not see.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            default: {}
                          maxOutputTokens:
                            description: Longer output loses its middle, with a notice.
                            type: integer
                            minimum: 16
                            default: 1024
                          headersEnv:
                            description: 'For an `mcp` URL: each HTTP header, and
                              the environment role''s variable that holds its whole
                              value.'
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            default: {}
                        x-kubernetes-validations:
                        - rule: '(has(self.builtin) ? 1 : 0) + (has(self.python) ?
                            1 : 0) + (has(self.mcp) ? 1 : 0) == 1'
                          message: set exactly one of builtin, python, mcp
                      default: []
                    environment:
                      description: Answers each reply that calls no tool, or brings
                        tools of its own.
                      type: object
                      properties:
                        python:
                          description: A class with `reset` and `step`, or one of
                            TRL's, whose methods are tools. Each episode has an instance.
                          type: string
                        openenv:
                          description: The address of an OpenEnv server.
                          type: string
                          pattern: ^https?://[^\s/]+\S*$
                        args:
                          description: Keyword arguments for the class, or for the
                            server's reset.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          default: {}
                      x-kubernetes-validations:
                      - rule: '(has(self.python) ? 1 : 0) + (has(self.openenv) ? 1
                          : 0) == 1'
                        message: set exactly one of python, openenv
                    agent:
                      description: Your own code, which runs the whole episode.
                      type: object
                      properties:
                        python:
                          description: A function that talks to the model at its `base_url`.
                          type: string
                        command:
                          description: A program and its arguments, as a list or as
                            one line. It reads the row from stdin. No shell runs it.
                          x-kubernetes-preserve-unknown-fields: true
                        args:
                          description: Keyword arguments for the function.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          default: {}
                      oneOf:
                      - required:
                        - python
                      - required:
                        - command
                    teacher:
                      description: The model that scores this task's sampled tokens,
                        for [distillation](distillation.md).
                      type: object
                      properties:
                        name:
                          description: A Hugging Face model id, or a folder. It must
                            have the trained model's vocabulary.
                          type: string
                          minLength: 1
                        revision:
                          description: A branch, tag or commit of a hub model.
                          type: string
                          minLength: 1
                      required:
                      - name
                    maxTurns:
                      description: The most replies in an episode with tools, an environment
                        or an agent.
                      type: integer
                      minimum: 1
                      default: 10
                    timeoutSeconds:
                      description: How long an episode may spend in its tools, environment
                        or agent. Generation does not count.
                      type: number
                      minimum: 0
                      exclusiveMinimum: true
                      default: 600.0
                  required:
                  - name
                  - data
                  x-kubernetes-validations:
                  - rule: '!has(self.agent) || (size(self.tools) == 0 && !has(self.environment))'
                    message: an agent brings its own tools
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: cannot change once the job exists
              evaluation:
                description: What to measure.
                type: object
                properties:
                  tasks:
                    description: Held-out tasks. They are evaluated at step 0 and
                      after the last step.
                    type: array
                    minItems: 1
                    items:
                      type: object
                      properties:
                        name:
                          description: The task's name in metrics and the journal.
                          type: string
                          pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                          maxLength: 63
                        weight:
                          description: Its share of the groups drawn, relative to
                            the other tasks.
                          type: number
                          minimum: 0
                          exclusiveMinimum: true
                          default: 1.0
                        data:
                          description: Where its rows come from.
                          type: object
                          properties:
                            path:
                              description: 'JSONL, JSON, CSV, TSV or parquet, compressed
                                or not: a file, a folder, a glob or a URI.'
                              type: string
                              minLength: 1
                            encoding:
                              description: Of text files that are not UTF-8 or UTF-16,
                                such as `cp1252` or `gbk`.
                              type: string
                            hub:
                              description: A Hugging Face data set.
                              type: string
                              minLength: 1
                            python:
                              description: A function that yields rows. It must yield
                                the same rows every time.
                              type: string
                            reasoningGym:
                              description: A reasoning-gym task, such as `chain_sum`.
                              type: string
                              minLength: 1
                            args:
                              description: Keyword arguments for the `python` function,
                                or the configuration of the `reasoningGym` task.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              default: {}
                            subset:
                              description: The configuration of a `hub` data set.
                              type: string
                              minLength: 1
                            split:
                              description: The split of a `hub` data set.
                              type: string
                              minLength: 1
                              default: train
                            promptField:
                              description: 'The column that holds the prompt: a string
                                or a list of chat messages. Dots reach inside.'
                              type: string
                              minLength: 1
                              default: prompt
                            answerField:
                              description: 'The column that holds the label. Dots
                                reach inside. Unset: `answer`, else `reward_model.ground_truth`.'
                              type: string
                              minLength: 1
                            messagesField:
                              description: 'For `sft`: the column that holds a conversation.
                                A row without `messages` is its prompt and then its
                                label.'
                              type: string
                              minLength: 1
                              default: messages
                            imageField:
                              description: 'The column with a row''s image or images.
                                Dots reach inside. Unset: `image`, else `images`.
                                `""`: none.'
                              type: string
                            limit:
                              description: Read only this many rows.
                              type: integer
                              minimum: 1
                            maxPromptTokens:
                              description: 'The longest prompt, after templating.
                                Unset: the model''s context less `sampling.maxNewTokens`.
                                With `sft` it is the longest row, and unset it is
                                the whole context.'
                              type: integer
                              minimum: 1
                            overlong:
                              description: What to do about a longer prompt.
                              type: string
                              enum:
                              - error
                              - skip
                              default: error
                            shuffle:
                              description: False draws rows in the file's order, in
                                every epoch.
                              type: boolean
                              default: true
                          x-kubernetes-validations:
                          - rule: has(self.hub) || (!has(self.subset) && self.split
                              == 'train')
                            message: subset and split have no effect without hub
                          - rule: '(has(self.path) ? 1 : 0) + (has(self.hub) ? 1 :
                              0) + (has(self.python) ? 1 : 0) + (has(self.reasoningGym)
                              ? 1 : 0) == 1'
                            message: set exactly one of path, hub, python, reasoningGym
                        systemPrompt:
                          description: A system message, for rows that have none of
                            their own.
                          type: string
                          minLength: 1
                        prefill:
                          description: Text that opens the first reply. It is not
                            trained.
                          type: string
                          minLength: 1
                        rewards:
                          description: An episode's reward is the weighted sum of
                            these, plus what its environment or agent gives.
                          type: array
                          items:
                            type: object
                            properties:
                              builtin:
                                description: A built-in grader.
                                type: string
                                enum:
                                - math
                                - exact
                                - regex
                                - code
                              python:
                                description: A function of your own.
                                type: string
                              model:
                                description: 'A Hugging Face sequence classifier:
                                  an id, or a folder.'
                                type: string
                                minLength: 1
                              judge:
                                description: A model that is asked for a score.
                                type: object
                                properties:
                                  url:
                                    description: An OpenAI-compatible API, such as
                                      `http://judge:8000/v1`.
                                    type: string
                                    pattern: ^https?://[^\s/]+\S*$
                                  model:
                                    description: The model to ask for.
                                    type: string
                                    minLength: 1
                                  prompt:
                                    description: What it is asked, with `{completion}`
                                      or `{conversation}`, and any of `{prompt}`,
                                      `{answer}` and `{images}`.
                                    type: string
                                    minLength: 1
                                  apiKeyEnv:
                                    description: The reward role's environment variable
                                      that holds the key.
                                    type: string
                                    minLength: 1
                                  concurrency:
                                    description: Requests in flight from each reward
                                      replica.
                                    type: integer
                                    minimum: 1
                                    default: 16
                                  range:
                                    description: '`[lowest, highest]`. A score outside
                                      it is no score, and `8/10` or `80%` is put on
                                      this scale.'
                                    type: array
                                    minItems: 2
                                    maxItems: 2
                                    items:
                                      type: number
                                required:
                                - url
                                - model
                                - prompt
                              name:
                                description: 'The name of its score in metrics and
                                  the journal. Unset: that of the grader or function.'
                                type: string
                                pattern: ^[A-Za-z0-9][A-Za-z0-9_.-]*$
                                maxLength: 63
                              weight:
                                description: Its weight in the episode's reward. With
                                  0 it is only measured.
                                type: number
                                default: 1.0
                              args:
                                description: Keyword arguments for the function. `regex`
                                  takes `pattern`, and a judge further fields of its
                                  request. A model takes `label`, `revision` and `trustRemoteCode`.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                default: {}
                              timeoutSeconds:
                                description: 'A grading that runs longer is killed
                                  and scores 0; a judge is asked again. Unset: 10;
                                  for a judge 120, and for `code` the sandbox''s limit.'
                                type: number
                                minimum: 0
                                exclusiveMinimum: true
                            x-kubernetes-validations:
                            - rule: '(has(self.builtin) ? 1 : 0) + (has(self.python)
                                ? 1 : 0) + (has(self.model) ? 1 : 0) + (has(self.judge)
                                ? 1 : 0) == 1'
                              message: set exactly one of builtin, python, model,
                                judge
                          default: []
                        tools:
                          description: What the model may call.
                          type: array
                          items:
                            type: object
                            properties:
                              builtin:
                                description: Runs the model's code in the sandbox.
                                type: string
                                enum:
                                - python
                                - shell
                              python:
                                description: A typed function with a docstring.
                                type: string
                              mcp:
                                description: 'An MCP server: a URL, a `file.py`, or
                                  a command. All of its tools are offered.'
                                type: string
                                minLength: 1
                              name:
                                description: What the model calls it. With `mcp`,
                                  the one tool to offer.
                                type: string
                                pattern: ^[A-Za-z0-9_-]+$
                                maxLength: 64
                              args:
                                description: Arguments that are fixed, and that the
                                  model does not see.
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                default: {}
                              maxOutputTokens:
                                description: Longer output loses its middle, with
                                  a notice.
                                type: integer
                                minimum: 16
                                default: 1024
                              headersEnv:
                                description: 'For an `mcp` URL: each HTTP header,
                                  and the environment role''s variable that holds
                                  its whole value.'
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                default: {}
                            x-kubernetes-validations:
                            - rule: '(has(self.builtin) ? 1 : 0) + (has(self.python)
                                ? 1 : 0) + (has(self.mcp) ? 1 : 0) == 1'
                              message: set exactly one of builtin, python, mcp
                          default: []
                        environment:
                          description: Answers each reply that calls no tool, or brings
                            tools of its own.
                          type: object
                          properties:
                            python:
                              description: A class with `reset` and `step`, or one
                                of TRL's, whose methods are tools. Each episode has
                                an instance.
                              type: string
                            openenv:
                              description: The address of an OpenEnv server.
                              type: string
                              pattern: ^https?://[^\s/]+\S*$
                            args:
                              description: Keyword arguments for the class, or for
                                the server's reset.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              default: {}
                          x-kubernetes-validations:
                          - rule: '(has(self.python) ? 1 : 0) + (has(self.openenv)
                              ? 1 : 0) == 1'
                            message: set exactly one of python, openenv
                        agent:
                          description: Your own code, which runs the whole episode.
                          type: object
                          properties:
                            python:
                              description: A function that talks to the model at its
                                `base_url`.
                              type: string
                            command:
                              description: A program and its arguments, as a list
                                or as one line. It reads the row from stdin. No shell
                                runs it.
                              x-kubernetes-preserve-unknown-fields: true
                            args:
                              description: Keyword arguments for the function.
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              default: {}
                          oneOf:
                          - required:
                            - python
                          - required:
                            - command
                        teacher:
                          description: The model that scores this task's sampled tokens,
                            for [distillation](distillation.md).
                          type: object
                          properties:
                            name:
                              description: A Hugging Face model id, or a folder. It
                                must have the trained model's vocabulary.
                              type: string
                              minLength: 1
                            revision:
                              description: A branch, tag or commit of a hub model.
                              type: string
                              minLength: 1
                          required:
                          - name
                        maxTurns:
                          description: The most replies in an episode with tools,
                            an environment or an agent.
                          type: integer
                          minimum: 1
                          default: 10
                        timeoutSeconds:
                          description: How long an episode may spend in its tools,
                            environment or agent. Generation does not count.
                          type: number
                          minimum: 0
                          exclusiveMinimum: true
                          default: 600.0
                      required:
                      - name
                      - data
                      x-kubernetes-validations:
                      - rule: '!has(self.agent) || (size(self.tools) == 0 && !has(self.environment))'
                        message: an agent brings its own tools
                    x-kubernetes-list-type: map
                    x-kubernetes-list-map-keys:
                    - name
                  everySteps:
                    description: Also evaluate after every so many steps.
                    type: integer
                    minimum: 1
                  samples:
                    description: Episodes per row.
                    type: integer
                    minimum: 1
                    default: 1
                  temperature:
                    description: 0 is greedy.
                    type: number
                    minimum: 0
                    default: 0.0
                  topP:
                    description: Sample from the likeliest tokens that make up this
                      much probability.
                    type: number
                    maximum: 1
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1.0
                required:
                - tasks
                x-kubernetes-validations:
                - rule: self.temperature > 0.0 || (self.samples == 1 && self.topP
                    == 1.0)
                  message: samples and topP have no effect at temperature 0
              algorithm:
                description: How episodes become gradients.
                type: object
                properties:
                  name:
                    description: A [preset](algorithms.md) for the settings below.
                      One that you set wins.
                    type: string
                    enum:
                    - grpo
                    - dapo
                    - dr-grpo
                    - rloo
                    - reinforce++
                    - gspo
                    - cispo
                    - ppo
                    - distill
                    - sft
                    default: grpo
                  groupSize:
                    description: Episodes per row.
                    type: integer
                    minimum: 1
                    default: 8
                  groupsPerStep:
                    description: Groups per step; with `sft`, rows.
                    type: integer
                    minimum: 1
                    default: 32
                  miniBatches:
                    description: Optimiser updates per step, each on its share of
                      the step's episodes.
                    type: integer
                    minimum: 1
                    default: 1
                  maxStaleness:
                    description: How many versions behind the trainer a trained token
                      may be. 0 is synchronous.
                    type: integer
                    minimum: 0
                    default: 1
                  clipLow:
                    description: The ratio is clipped below at 1 minus this. Clips
                      act only from the second mini-batch on.
                    type: number
                    minimum: 0
                    maximum: 1
                  clipHigh:
                    description: And above at 1 plus this.
                    type: number
                    minimum: 0
                  dualClip:
                    description: The bound on the ratio where the advantage is negative.
                    type: number
                    minimum: 1
                    exclusiveMinimum: true
                  klCoefficient:
                    description: The weight in the loss of the k3 estimate of the
                      KL divergence from the run's first weights.
                    type: number
                    minimum: 0
                    default: 0.0
                  klInReward:
                    description: A KL penalty that is taken from the reward, before
                      the advantage is worked out.
                    type: object
                    properties:
                      coefficient:
                        description: Each trained token costs this much of its log-probability
                          less that under the run's first weights.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        default: 0.001
                      target:
                        description: If set, the coefficient adapts, to bring the
                          KL of a token to this.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                      horizon:
                        description: 'With `target`: over this many episodes, the
                          coefficient changes by about a fifth at most.'
                        type: integer
                        minimum: 1
                        default: 10000
                  teacherCoefficient:
                    description: Adds this much of the teacher's log-probability less
                      the sampler's to each token's advantage.
                    type: number
                    minimum: 0
                    default: 0.0
                  entropyCoefficient:
                    description: The weight of the entropy bonus.
                    type: number
                    minimum: 0
                    default: 0.0
                  lossAggregation:
                    description: How the tokens' losses become one number.
                    type: string
                    enum:
                    - token-mean
                    - seq-mean-token-mean
                    - seq-mean-token-sum
                    - seq-mean-token-sum-norm
                  behaviorWeightCap:
                    description: 'The cap on a token''s importance weight: its probability
                      under the trainer over that under the sampler.'
                    type: number
                    minimum: 1
                    default: 2.0
                  routerReplay:
                    description: 'For a mixture of experts: the trainer sends each
                      token to the experts that the sampler chose.'
                    type: boolean
                    default: false
                  filterGroups:
                    description: Drops each group whose episodes all did equally well,
                      and draws another. On with `dapo`, or if set.
                    type: object
                    properties:
                      enabled:
                        description: False turns off the filter that `dapo` has.
                        type: boolean
                        default: true
                      metric:
                        description: '`reward`, which is after shaping, or the name
                          of a score.'
                        type: string
                        minLength: 1
                        default: reward
                      maxAttempts:
                        description: The job fails if this many times `groupsPerStep`
                          groups do not fill one step.
                        type: integer
                        minimum: 1
                        default: 10
                  overlongBuffer:
                    description: A penalty on responses that come near the limit.
                      On with `dapo`, or if set.
                    type: object
                    properties:
                      length:
                        description: 'The penalty grows over this many tokens before
                          the longest response. Unset: a fifth of that.'
                        type: integer
                        minimum: 1
                      penalty:
                        description: Taken from the reward of the longest response.
                          0 turns the buffer off.
                        type: number
                        minimum: 0
                        default: 1.0
                  critic:
                    description: The value model of `ppo`.
                    type: object
                    properties:
                      learningRate:
                        description: The critic's peak learning rate. It follows `training.schedule`.
                        type: number
                        maximum: 1
                        minimum: 0
                        exclusiveMinimum: true
                        default: 1.0e-05
                      warmupSteps:
                        description: For this many steps only the critic learns.
                        type: integer
                        minimum: 0
                        default: 0
                      gamma:
                        description: The discount from one trained token to the next.
                        type: number
                        maximum: 1
                        minimum: 0
                        exclusiveMinimum: true
                        default: 1.0
                      lambda:
                        description: GAE's trade of variance for bias.
                        type: number
                        minimum: 0
                        maximum: 1
                        default: 1.0
                  advantage:
                    description: Your own, in place of the preset's.
                    type: object
                    properties:
                      python:
                        description: A function on tensors, with the signature of
                          the built-in ones.
                        type: string
                      args:
                        description: Further keyword arguments for it.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        default: {}
                    required:
                    - python
                  loss:
                    description: Your own, in place of the preset's.
                    type: object
                    properties:
                      python:
                        description: A function on tensors, with the signature of
                          the built-in ones.
                        type: string
                      args:
                        description: Further keyword arguments for it.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        default: {}
                    required:
                    - python
                default:
                  name: grpo
                  groupSize: 8
                  groupsPerStep: 32
                  miniBatches: 1
                  maxStaleness: 1
                  klCoefficient: 0.0
                  teacherCoefficient: 0.0
                  entropyCoefficient: 0.0
                  behaviorWeightCap: 2.0
                  routerReplay: false
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: cannot change once the job exists
              sampling:
                description: How replies are sampled. The model's own generation defaults
                  are never used.
                type: object
                properties:
                  temperature:
                    description: The temperature of training episodes. The trainer
                      uses the same.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1.0
                  maxNewTokens:
                    description: The longest reply.
                    type: integer
                    minimum: 1
                    default: 512
                  maxResponseTokens:
                    description: 'All that follows the prompt in an episode, observations
                      too. Unset: only the model''s context limits it.'
                    type: integer
                    minimum: 1
                  stop:
                    description: A reply also ends with the token that completes one
                      of these strings.
                    type: array
                    items:
                      type: string
                      minLength: 1
                    default: []
                default:
                  temperature: 1.0
                  maxNewTokens: 512
                  stop: []
                x-kubernetes-validations:
                - rule: self == oldSelf
                  message: cannot change once the job exists
              training:
                description: The optimiser, and how long to run.
                type: object
                properties:
                  steps:
                    description: How many steps to take.
                    type: integer
                    minimum: 1
                  epochs:
                    description: Or how many times to train every row of every task.
                    type: integer
                    minimum: 1
                  learningRate:
                    description: AdamW's peak learning rate.
                    type: number
                    maximum: 1
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1.0e-06
                  schedule:
                    description: How the rate falls after warm-up.
                    type: string
                    enum:
                    - constant
                    - linear
                    - cosine
                    default: constant
                    x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot change once the job exists
                  warmupSteps:
                    description: The rate rises linearly over this many steps.
                    type: integer
                    minimum: 0
                    default: 0
                    x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot change once the job exists
                  weightDecay:
                    description: AdamW's weight decay.
                    type: number
                    minimum: 0
                    default: 0.0
                    x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot change once the job exists
                  maxGradNorm:
                    description: The gradient is clipped to this norm.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 1.0
                    x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot change once the job exists
                  maxTokensPerMicroBatch:
                    description: 'Bounds a rank''s memory, and changes no gradient.
                      A longer sequence goes alone. Unset: planned; 4096 on a CPU.'
                    type: integer
                    minimum: 1
                  gradientCheckpointing:
                    description: 'Saves memory by computing each layer''s activations
                      again in the backward pass. Unset: if the GPU needs it.'
                    type: boolean
                  maxFailedFraction:
                    description: The job stops when more than this share of recent
                      episodes could not be scored.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                    default: 0.1
                  seed:
                    description: Seeds the order of rows and the sampling.
                    type: integer
                    minimum: 0
                    maximum: 2147483648
                    exclusiveMaximum: true
                    default: 0
                    x-kubernetes-validations:
                    - rule: self == oldSelf
                      message: cannot change once the job exists
                x-kubernetes-validations:
                - rule: '(has(self.steps) ? 1 : 0) + (has(self.epochs) ? 1 : 0) ==
                    1'
                  message: set exactly one of steps, epochs
              checkpoint:
                description: When to save, and what to keep.
                type: object
                properties:
                  everySteps:
                    description: Save after every so many steps. The last step is
                      always saved.
                    type: integer
                    minimum: 1
                  everyMinutes:
                    description: Also save when this long has passed since the last
                      checkpoint.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    default: 15.0
                  keep:
                    description: 'Keep only the newest so many checkpoints. Unset:
                      all.'
                    type: integer
                    minimum: 1
                  journalSteps:
                    description: 'Keep only the newest so many steps of the journal,
                      and those after the oldest checkpoint. Unset: all.'
                    type: integer
                    minimum: 1
                default:
                  everyMinutes: 15.0
              tracking:
                description: Where else the figures go. These need the `tracking`
                  extra, and their failure never stops training.
                type: object
                properties:
                  tensorboard:
                    description: Writes every figure to `tensorboard/` in the run
                      folder.
                    type: boolean
                    default: false
                  wandb:
                    description: Sends every figure to Weights & Biases, if set, even
                      to `{}`.
                    type: object
                    properties:
                      project:
                        description: The W&B project. The run is named after the job,
                          and the key comes from `WANDB_API_KEY`.
                        type: string
                        minLength: 1
                        default: kuberl
                      entity:
                        description: 'The team. Unset: the key''s default.'
                        type: string
                        minLength: 1
                default:
                  tensorboard: false
              coordinator:
                description: The service that runs episodes and keeps the journal.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  workers:
                    description: Processes that run episodes, each on about one core.
                      With 0 the coordinator runs them itself.
                    type: integer
                    minimum: 0
                    maximum: 64
                    default: 0
                default:
                  env: []
                  workers: 0
              trainer:
                description: The FSDP2 trainer.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are.
                    type: integer
                    minimum: 1
                    default: 1
                  gpus:
                    description: GPUs per replica.
                    type: integer
                    minimum: 0
                    default: 0
                  processes:
                    description: 'Ranks per replica. Unset: `gpus`, or 1.'
                    type: integer
                    minimum: 1
                  offload:
                    description: 'Keeps weights, gradients and the optimiser in host
                      memory, which is slower. Unset: if nothing else fits.'
                    type: boolean
                  compile:
                    description: Compiles the head, and each block of a dense model
                      that runs on flash attention, with `torch.compile`.
                    type: boolean
                    default: true
                  parallelism:
                    description: How the ranks divide the work. Whatever this leaves,
                      they divide by data.
                    type: object
                    properties:
                      replicate:
                        description: How many copies of the weights and the optimiser
                          there are (HSDP). FSDP shards each over its ranks.
                        type: integer
                        minimum: 1
                        default: 1
                      tensor:
                        description: How many ranks divide the heads and the MLP of
                          each block, and take the same tokens.
                        type: integer
                        minimum: 1
                        default: 1
                      context:
                        description: How many ranks divide the tokens of each micro-batch
                          (Ulysses).
                        type: integer
                        minimum: 1
                        default: 1
                      expert:
                        description: How many ranks divide the experts of each block.
                          They are among the ranks of one copy, and add none.
                        type: integer
                        minimum: 1
                        default: 1
                    default:
                      replicate: 1
                      tensor: 1
                      context: 1
                      expert: 1
                x-kubernetes-validations:
                - rule: 'self.replicas * (has(self.processes) ? self.processes : self.gpus
                    > 0 ? self.gpus : 1) % (self.parallelism.replicate * self.parallelism.tensor
                    * self.parallelism.context) == 0'
                  message: the ranks must be a multiple of parallelism's replicate
                    * tensor * context
                - rule: 'self.replicas * (has(self.processes) ? self.processes : self.gpus
                    > 0 ? self.gpus : 1) % (self.parallelism.replicate * self.parallelism.expert)
                    == 0'
                  message: the ranks must be a multiple of parallelism's replicate
                    * expert
                - rule: self.gpus == 0 || !has(self.processes) || self.processes ==
                    self.gpus
                  message: processes must equal gpus
                default:
                  env: []
                  replicas: 1
                  gpus: 0
                  compile: true
                  parallelism:
                    replicate: 1
                    tensor: 1
                    context: 1
                    expert: 1
              broadcast:
                description: The service that carries weights from the trainer to
                  the replicas.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: Each holds an equal part of the model.
                    type: integer
                    minimum: 1
                    maximum: 256
                    default: 1
                  gpus:
                    description: 1 gives each replica the GPU that NCCL needs.
                    type: integer
                    minimum: 0
                    maximum: 1
                    default: 0
                  transport:
                    description: How weights reach the replicas. `auto` is `nccl`
                      if this role and the replicas have GPUs, else `gloo`.
                    type: string
                    enum:
                    - auto
                    - nccl
                    - gloo
                    - stream
                    - storage
                    default: auto
                x-kubernetes-validations:
                - rule: self.gpus == 0 || self.transport in ['auto', 'nccl']
                  message: gpus has no effect with this transport
                default:
                  env: []
                  replicas: 1
                  gpus: 0
                  transport: auto
              rollout:
                description: The replicas that generate.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are.
                    type: integer
                    minimum: 1
                    default: 1
                  gpus:
                    description: 'GPUs per replica: the tensor-parallel size of vLLM
                      or SGLang.'
                    type: integer
                    minimum: 0
                    default: 0
                  engine:
                    description: '`auto` is `vllm` where it is installed and has a
                      GPU, else `transformers`.'
                    type: string
                    enum:
                    - auto
                    - vllm
                    - sglang
                    - transformers
                    default: auto
                  engineArgs:
                    description: The engine's own arguments, such as vLLM's `max_num_seqs`.
                      Those that set memory are planned, unless given.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                  autoscale:
                    description: Adds replicas while the trainer waits for them, and
                      removes idle ones. `replicas` is the number to start with.
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest.
                        type: integer
                        minimum: 1
                        default: 1
                      maxReplicas:
                        description: The most.
                        type: integer
                        minimum: 2
                    required:
                    - maxReplicas
                    x-kubernetes-validations:
                    - rule: self.minReplicas < self.maxReplicas
                      message: maxReplicas must be above minReplicas
                  staging:
                    description: '`whole` keeps a copy of the weights in host memory,
                      and `buckets` none. `auto` is `whole` where that fits.'
                    type: string
                    enum:
                    - auto
                    - whole
                    - buckets
                    default: auto
                  colocate:
                    description: The replicas take turns with the trainer on its GPUs.
                      On a cluster they run in its pod.
                    type: boolean
                    default: false
                x-kubernetes-validations:
                - rule: self.engine != 'transformers' || self.gpus <= 1
                  message: engine transformers uses one GPU
                - rule: '!self.colocate || (self.staging != ''buckets'' && !has(self.autoscale))'
                  message: 'colocate goes with neither staging: buckets nor autoscale'
                default:
                  env: []
                  replicas: 1
                  gpus: 0
                  engine: auto
                  engineArgs: {}
                  staging: auto
                  colocate: false
              teacher:
                description: The replicas that score tokens. They start if a task
                  has a teacher.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are of each teacher.
                    type: integer
                    minimum: 1
                    default: 1
                  gpus:
                    description: 'GPUs per replica: the tensor-parallel size of vLLM
                      or SGLang.'
                    type: integer
                    minimum: 0
                    default: 0
                  engine:
                    description: '`auto` is `vllm` where it is installed and has a
                      GPU, else `transformers`.'
                    type: string
                    enum:
                    - auto
                    - vllm
                    - sglang
                    - transformers
                    default: auto
                  engineArgs:
                    description: The engine's own arguments, such as vLLM's `max_num_seqs`.
                      Those that set memory are planned, unless given.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    default: {}
                x-kubernetes-validations:
                - rule: self.engine != 'transformers' || self.gpus <= 1
                  message: engine transformers uses one GPU
                default:
                  env: []
                  replicas: 1
                  gpus: 0
                  engine: auto
                  engineArgs: {}
              reward:
                description: The service that scores episodes.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are.
                    type: integer
                    minimum: 1
                    default: 1
                  gpus:
                    description: 1 runs each replica's reward models on a GPU.
                    type: integer
                    minimum: 0
                    maximum: 1
                    default: 0
                default:
                  env: []
                  replicas: 1
                  gpus: 0
              environment:
                description: The service that hosts tools, environments and agents.
                  It starts if a task has any.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are.
                    type: integer
                    minimum: 1
                    default: 1
                  maxEpisodes:
                    description: Episodes open at once on each replica. Lower it for
                      heavy environments, or where each starts a command.
                    type: integer
                    minimum: 1
                    default: 1024
                  workers:
                    description: Processes on each replica that run episodes. Raise
                      it for code that blocks. Each loads your code for itself.
                    type: integer
                    minimum: 1
                    maximum: 256
                    default: 1
                default:
                  env: []
                  replicas: 1
                  maxEpisodes: 1024
                  workers: 1
              sandbox:
                description: The service that runs the model's code. It starts for
                  built-in tools and `code`, or if set, even to `{}`.
                type: object
                properties:
                  env:
                    description: Environment variables for this role.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                        value:
                          description: Its value.
                          type: string
                          default: ''
                        valueFrom:
                          description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                            {name: hub, key: token}}`.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.value == '' || !has(self.valueFrom)
                        message: value has no effect with valueFrom
                    default: []
                  image:
                    description: Cluster only. This role's image, in place of the
                      job's.
                    type: string
                    minLength: 1
                  resources:
                    description: 'Cluster only. A container''s `requests` and `limits`;
                      `gpus` is added. Unset: 100m and 512Mi, or as planned.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Cluster only. A pod's `metadata` and `spec`, merged
                      last. KubeRL's container is `main`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: How many there are.
                    type: integer
                    minimum: 1
                    default: 1
                  limits:
                    description: Of each execution.
                    type: object
                    properties:
                      seconds:
                        description: Wall-clock time.
                        type: number
                        maximum: 86400
                        minimum: 0
                        exclusiveMinimum: true
                        default: 10.0
                      memory:
                        description: Memory of all its processes together, and address
                          space of each.
                        type: string
                        pattern: ^[1-9][0-9]{0,5}(Mi|Gi)$
                        default: 1Gi
                      processes:
                        description: Processes and threads alive at once.
                        type: integer
                        minimum: 1
                        maximum: 4096
                        default: 32
                      disk:
                        description: What the episode's folder may hold.
                        type: string
                        pattern: ^[1-9][0-9]{0,5}(Mi|Gi)$
                        default: 256Mi
                      outputBytes:
                        description: Of stdout and stderr together.
                        type: integer
                        minimum: 1
                        maximum: 16000000
                        default: 1000000
                    default:
                      seconds: 10.0
                      memory: 1Gi
                      processes: 32
                      disk: 256Mi
                      outputBytes: 1000000
                  runtimeClassName:
                    description: Cluster only. A RuntimeClass for the sandbox's pods,
                      such as gVisor's or Kata's.
                    type: string
                    minLength: 1
                  unconfined:
                    description: Runs the model's code without Landlock and seccomp.
                      It can then do all that the sandbox's own process can.
                    type: boolean
                    default: false
              image:
                description: 'Cluster only. The image of every role. Unset: the chart''s
                  CUDA image for roles with GPUs, else its CPU image.'
                type: string
                minLength: 1
              env:
                description: Cluster only. Environment variables for every role but
                  the sandbox.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The variable's name.
                      type: string
                      pattern: ^[A-Za-z_][A-Za-z0-9_]*$
                    value:
                      description: Its value.
                      type: string
                      default: ''
                    valueFrom:
                      description: 'Cluster only. As in a pod, such as `{secretKeyRef:
                        {name: hub, key: token}}`.'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: self.value == '' || !has(self.valueFrom)
                    message: value has no effect with valueFrom
                default: []
              mounts:
                description: Cluster only. Volumes for every role but the sandbox,
                  such as data or a model.
                type: array
                items:
                  type: object
                  properties:
                    claimName:
                      description: A PersistentVolumeClaim in the job's namespace.
                      type: string
                      pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                      maxLength: 253
                    path:
                      description: 'Where the pods see it: an absolute path.'
                      type: string
                      pattern: ^/[^:]+$
                      maxLength: 1024
                  required:
                  - claimName
                  - path
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - path
                default: []
              code:
                description: Cluster only. Your own files and packages.
                type: object
                properties:
                  configMap:
                    description: A ConfigMap whose keys are files. Relative paths
                      start there. `kuberl submit` makes one.
                    type: string
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    maxLength: 253
                  include:
                    description: Files, folders or globs for `kuberl submit` to send,
                      besides those that the manifest names and they import.
                    type: array
                    items:
                      type: string
                      minLength: 1
                    default: []
                  requirements:
                    description: pip requirements, installed over the image's packages
                      as each pod starts.
                    type: array
                    items:
                      type: string
                      pattern: ^[^-\s]
                    default: []
                x-kubernetes-validations:
                - rule: '!has(self.include) || size(self.include) == 0'
                  message: include is read by `kuberl submit` alone
                default:
                  include: []
                  requirements: []
              storage:
                description: Cluster only. The volume or object store that holds the
                  run folder, at `NAMESPACE/NAME`.
                type: object
                properties:
                  claimName:
                    description: 'A PersistentVolumeClaim of yours. Unset: one is
                      made, named `JOB-runs`, and it outlives the job.'
                    type: string
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    maxLength: 253
                  size:
                    description: Of the claim that is made.
                    type: string
                    pattern: ^[0-9]+(\.[0-9]+)?[MGTP]i?$
                    maxLength: 16
                    default: 100Gi
                  className:
                    description: 'The StorageClass of the claim that is made. Unset:
                      the cluster''s default.'
                    type: string
                    pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                    maxLength: 253
                  uri:
                    description: 'An object store in place of a claim: `s3://BUCKET/PREFIX`,
                      with `AWS_` variables in `env`, or `gs://...`.'
                    type: string
                    pattern: ^(s3|gs)://[^/\s$]+[^\s$]*$
                    maxLength: 1024
                x-kubernetes-validations:
                - rule: '!has(self.claimName) || (self.size == ''100Gi'' && !has(self.className))'
                  message: size and className have no effect with claimName
                - rule: '!has(self.uri) || (!has(self.claimName) && self.size == ''100Gi''
                    && !has(self.className))'
                  message: uri takes the place of a claim
                - rule: self == oldSelf
                  message: cannot change once the job exists
                default:
                  size: 100Gi
              suspend:
                description: Cluster only. True saves a checkpoint and frees every
                  pod; false goes on from there.
                type: boolean
                default: false
              backoffLimit:
                description: Cluster only. How many crashes with no step between them
                  the job survives. An eviction does not count.
                type: integer
                minimum: 0
                default: 6
              activeDeadlineSeconds:
                description: Cluster only. The job fails this long after it started,
                  or was last resumed.
                type: integer
                minimum: 1
              ttlSecondsAfterFinished:
                description: Cluster only. The RLJob is deleted this long after it
                  completes or fails. Its storage stays.
                type: integer
                minimum: 0
              queueName:
                description: Cluster only. The Kueue LocalQueue that admits the job's
                  pods.
                type: string
                pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                maxLength: 63
            required:
            - model
            - tasks
            - training
            x-kubernetes-validations:
            - rule: self.broadcast.transport != 'nccl' || self.broadcast.gpus > 0
              message: 'broadcast.transport: nccl needs its gpus'
            - rule: self.broadcast.gpus == 0 || self.rollout.gpus > 0
              message: broadcast.gpus has no effect without rollout.gpus
            - rule: '!self.rollout.colocate || (self.trainer.replicas == 1 && self.broadcast.replicas
                == 1)'
              message: rollout.colocate is for one machine, so trainer.replicas and
                broadcast.replicas must be 1
            - rule: '!self.rollout.colocate || self.rollout.replicas * self.rollout.gpus
                <= self.trainer.gpus'
              message: with rollout.colocate the replicas have only the trainer's
                GPUs
            - rule: (size(self.tasks) > 1 && has(self.training.steps)) || self.tasks.all(task,
                task.weight == 1.0)
              message: a task's weight has no effect with one task, or with training.epochs
            - rule: self.teacher.replicas == 1 || self.tasks.exists(t, has(t.teacher))
                || (has(self.evaluation) && self.evaluation.tasks.exists(t, has(t.teacher)))
              message: teacher has no effect unless a task has a teacher
            - rule: self.algorithm.name != 'distill' || self.tasks.all(t, has(t.teacher))
              message: with distill, a task needs a teacher
            - rule: self.algorithm.name in ['sft', 'distill'] || self.tasks.all(t,
                size(t.rewards) > 0 || has(t.environment) || has(t.agent))
              message: a task's rewards is required
          status:
            description: How the job stands.
            type: object
            properties:
              observedGeneration:
                description: The generation that this status describes.
                type: integer
              phase:
                description: A summary of the conditions.
                type: string
                enum:
                - Queued
                - Pending
                - Running
                - Restarting
                - Stopping
                - Suspended
                - Complete
                - Failed
              message:
                description: What the job is doing, or why it is not.
                type: string
              conditions:
                description: Ready, Suspended, Complete and Failed.
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: Ready, Suspended, Complete or Failed.
                      type: string
                      enum:
                      - Ready
                      - Suspended
                      - Complete
                      - Failed
                    status:
                      description: Whether it holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: Why, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                      format: date-time
                    observedGeneration:
                      description: The generation that this describes.
                      type: integer
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              startTime:
                description: When the job started or was last resumed. Time in a queue
                  before that does not count.
                type: string
                format: date-time
              completionTime:
                description: When it completed or failed.
                type: string
                format: date-time
              step:
                description: The last finished step.
                type: integer
              steps:
                description: How many there will be.
                type: integer
              reward:
                description: The mean reward of the last step, to four figures.
                type: number
              transport:
                description: How the last weights reached the replicas.
                type: string
              rollouts:
                description: Rollout pods that are ready.
                type: integer
              autoscaled:
                description: The rollout replicas that `rollout.autoscale` has chosen.
                type: object
                properties:
                  replicas:
                    description: The number that the job last asked for.
                    type: integer
                  inPlaceOf:
                    description: What `spec.rollout.replicas` was then. Once that
                      changes, it stands again.
                    type: integer
                required:
                - replicas
                - inPlaceOf
              selector:
                description: Selects the rollout pods, for the scale subresource.
                type: string
              restarts:
                description: Lost pods that were replaced. The trainer's pods together
                  are one.
                type: integer
              failures:
                description: Crashes since the last step, which count against `backoffLimit`.
                type: integer
              firstFailure:
                description: The first of the latest crashes that came with no step
                  between them, or the error that ended the job.
                type: object
                properties:
                  pod:
                    description: The pod. One that crashed is kept for its logs while
                      it is named here.
                    type: string
                  reason:
                    description: Why it was lost, in one word.
                    type: string
                  message:
                    description: Why, for people.
                    type: string
                  time:
                    description: When.
                    type: string
                    format: date-time
                  exitCode:
                    description: Its exit status, if it had ended.
                    type: integer
                  logTail:
                    description: The end of its log.
                    type: string
                required:
                - pod
                - reason
                - message
                - time
              lastRestart:
                description: The cause of the latest restart.
                type: object
                properties:
                  pod:
                    description: The pod. One that crashed is kept for its logs while
                      it is named here.
                    type: string
                  reason:
                    description: Why it was lost, in one word.
                    type: string
                  message:
                    description: Why, for people.
                    type: string
                  time:
                    description: When.
                    type: string
                    format: date-time
                  exitCode:
                    description: Its exit status, if it had ended.
                    type: integer
                  logTail:
                    description: The end of its log.
                    type: string
                required:
                - pod
                - reason
                - message
                - time
              pods:
                description: The pods that the job should have. Any other is stopped.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The pod's name.
                      type: string
                    role:
                      description: Its role.
                      type: string
                    index:
                      description: Its number within the role.
                      type: integer
                    created:
                      description: Whether the pod has been seen, so that its absence
                        means that it was deleted.
                      type: boolean
                    disruptions:
                      description: How often the cluster has taken this place's pod
                        since the last step.
                      type: integer
                    notBefore:
                      description: After several of those, when the pod may be made.
                      type: string
                      format: date-time
                  required:
                  - name
                  - role
                  - index
              images:
                description: The chart's images when the pods started, so that an
                  upgrade does not change a running job.
                type: object
                properties:
                  cpu:
                    description: For roles without GPUs.
                    type: string
                  cuda:
                    description: For roles with GPUs.
                    type: string
                  sglang:
                    description: For pods that run SGLang.
                    type: string
              revision:
                description: A digest of the settings that a pod reads. When it changes,
                  all pods start again.
                type: string
              attempt:
                description: Rises whenever pods are named.
                type: integer
              start:
                description: The attempt at which all pods last started together.
                type: integer
              placement:
                description: The attempt at which the pods that share a ReadWriteOnce
                  claim last chose their node.
                type: integer
              needs:
                description: 'For a job with GPUs: what its check found. Unset until
                  that has passed.'
                type: array
                items:
                  type: object
                  properties:
                    role:
                      description: A role.
                      type: string
                    memory:
                      description: The bytes of memory that one of its pods needs,
                        by the memory plan.
                      type: integer
                      minimum: 0
                    disk:
                      description: The bytes that the pod downloads.
                      type: integer
                      minimum: 0
                  required:
                  - role
                  - memory
                  - disk
              defaultQueue:
                description: Whether Kueue puts this namespace's pods in its `default`
                  queue, so that the job queues there as a group.
                type: boolean
