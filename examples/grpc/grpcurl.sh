#!/bin/sh
# One step of SGD by hand. Start the gateway first: gradmill worker --kvstore local
# Usage: grpcurl.sh [HOST:PORT]
set -eu
address=${1:-127.0.0.1:9092}
call() { grpcurl -plaintext -d "$2" "$address" "gradmill.v1.KVStore/$1"; }

grpcurl -plaintext "$address" list
call Init '{"tensors": [{"key": {"name": "w"}, "shape": [2], "values": [1, 2]}]}'
call SetOptimizer '{"optimizer": {"name": "sgd", "lr": 0.5}}'
call Push '{"tensors": [{"key": {"name": "w"}, "shape": [2], "values": [1, 1]}]}'
call Pull '{"keys": [{"name": "w"}], "as_values": true}'
call Close '{}'
