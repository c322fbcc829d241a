from kuberl_operator.main import main

main()
