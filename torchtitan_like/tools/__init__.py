"""The commands. Each module has a `main(argv)`, and `cli` lists them."""
