fp8serve_add_python_test(docs_test PATHS test_manual.py)
