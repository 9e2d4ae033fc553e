"""Device choice and memory budgets. Importing any of it loads no tensor library and no kernel compiler."""
