"""Convert SmolLM2's bf16 safetensors to an f16 GGUF file, without torch: `to_gguf.py MODEL_DIR OUT.gguf`."""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np

NORMAL_TOKEN, CONTROL_TOKEN = 1, 3


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def add_architecture(writer, config):
    heads = config["num_attention_heads"]
    writer.add_name("SmolLM2-135M-Instruct")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)


def add_tokenizer(writer, config, source):
    tokenizer = read_json(source / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([CONTROL_TOKEN if i in special else NORMAL_TOKEN for i in range(len(vocabulary))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(source / "tokenizer_config.json")["chat_template"])


def add_tensors(writer, config, source):
    raw = np.memmap(source / "model.safetensors", mode="r")
    (header_bytes,) = struct.unpack("<Q", bytes(raw[:8]))
    header, data = json.loads(bytes(raw[8 : 8 + header_bytes])), raw[8 + header_bytes :]
    header.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        # bf16 is the upper half of a float32.
        tensor = (np.frombuffer(data[start:end], "<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if heads := rotary_heads.get(name.split(".")[-2]):
            # llama.cpp interleaves the two rotary halves of each head.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        tensor = tensor if tensor.ndim == 1 else tensor.astype(np.float16)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)


def convert(source, target):
    config = read_json(source / "config.json")
    writer = gguf.GGUFWriter(target, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, config, source)
    add_tensors(writer, config, source)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
