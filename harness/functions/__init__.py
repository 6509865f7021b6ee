"""The ways in for functions and modules: `assert_correct` and `benchmark`. Only `callables` imports torch."""
