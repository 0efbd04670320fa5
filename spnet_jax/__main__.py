from spnet_jax.cli import main

main()
