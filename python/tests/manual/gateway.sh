# The page relies on this default. Naming it here gets it replaced by a free port.
export GRADMILL_LISTEN=127.0.0.1:9092
NEXT_BLOCK >look.log 2>&1
wait $!
tr -d ' \n' <look.log | grep -F '"values":[1,2]'

python -m grpc_tools.protoc -I proto/gradmill/v1 kvstore.proto --python_out=. --grpc_python_out=.
echo 'PYTHONPATH=. exec python examples/grpc/client.py "$1"' >client
chmod +x client
NEXT_BLOCK >job.log 2>&1
grep -F "[worker 1] round 2: 4 elements, from 7.0 to 7.0" job.log

NEXT_BLOCK >examples.log 2>&1
grep -F "round 2: 4 elements, from 3.0 to 3.0" examples.log
tr -d ' \n' <examples.log | grep -F '"values":[0.5,1.5]'
