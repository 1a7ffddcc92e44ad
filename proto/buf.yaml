version: v2
lint:
  use:
    - STANDARD
  # The public service is gradmill.v1.KVStore.
  service_suffix: KVStore
  # The protocol between nodes has a version number of its own, and no clients of others.
  ignore_only:
    PACKAGE_VERSION_SUFFIX: [gradmill/cluster]
    RPC_REQUEST_RESPONSE_UNIQUE: [gradmill/cluster]
    RPC_REQUEST_STANDARD_NAME: [gradmill/cluster]
    RPC_RESPONSE_STANDARD_NAME: [gradmill/cluster]
    SERVICE_SUFFIX: [gradmill/cluster]
breaking:
  use:
    - FILE
  ignore: [gradmill/cluster]
