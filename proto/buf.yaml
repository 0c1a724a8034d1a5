version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  # The only exceptions are the `buf:lint:ignore` comments on Generate and Complete.
breaking:
  use:
    - FILE
