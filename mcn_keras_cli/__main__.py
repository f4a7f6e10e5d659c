from mcn_keras_cli import main

main()
