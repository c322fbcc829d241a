from kuberl.cli.main import main

main()
