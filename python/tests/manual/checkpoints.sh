gradmill train -n 1 -s 1 --epochs 1 --checkpoint-every 10
echo '{"model_type": "gpt2"}' >config.json
NEXT_BLOCK >list.log 2>&1
grep round-10 list.log
ls model.safetensors my-model/model.safetensors my-model/config.json
