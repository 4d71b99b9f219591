from onnxkiln.cli.main import main

main()
