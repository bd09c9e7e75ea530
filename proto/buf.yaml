version: v2
lint:
  use:
    - STANDARD
  # Google's AIPs have the standard methods return the resource itself.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_RESPONSE_STANDARD_NAME
# By file, since the SDK's modules are named for the files. tests/released applies this.
breaking:
  use:
    - FILE
