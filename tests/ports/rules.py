"""The rules of each pair, written by hand for the files that transformers saves."""

from jaxdata.checkpoints import Rules, concat, part, transpose

_BERT, _VIT, _GPT = "encoder.layer.{i}", "vit.encoder.layer.{i}", "transformer.h.{i}"
_LAYER, _EXPERT = "model.layers.{i}", "model.layers.{i}.block_sparse_moe.experts.{e}"
_SIDES = "{encoder,decoder}"

_TUNIX = {
    "": "model",
    "embedder": "model.embed_tokens",
    "final_norm": "model.norm",
    "layers.{i}.attn": f"{_LAYER}.self_attn",
    "layers.{i}.attn.{q,k,v,o}_proj": transpose(_LAYER + ".self_attn.{q,k,v,o}_proj"),
}
_TUNIX_LLAMA = _TUNIX | {"lm_head": transpose("lm_head")}

RULES = {
    "bert": Rules(
        {
            "{tok,pos,seg}_emb": "embeddings.{word,position,token_type}_embeddings",
            "emb_norm": "embeddings.LayerNorm",
            "blocks.{i}.mha": f"{_BERT}.attention.self",
            "blocks.{i}.mha.out": f"{_BERT}.attention.output.dense",
            "blocks.{i}.norm1": f"{_BERT}.attention.output.LayerNorm",
            "blocks.{i}.linear1": f"{_BERT}.intermediate.dense",
            "blocks.{i}.linear2": f"{_BERT}.output.dense",
            "blocks.{i}.norm2": f"{_BERT}.output.LayerNorm",
        },
        ignore=["pooler.*", "embeddings.position_ids"],
    ),
    "vit": {
        "stem": "vit.embeddings.patch_embeddings.projection",
        "cls": "vit.embeddings.cls_token",
        "posemb": "vit.embeddings.position_embeddings",
        "trunk.pre_attn": f"{_VIT}.layernorm_before",
        "trunk.sa": f"{_VIT}.attention.attention",
        "trunk.sa.out": f"{_VIT}.attention.output.dense",
        "trunk.pre_ffn": f"{_VIT}.layernorm_after",
        "trunk.ffn.layers.0": f"{_VIT}.intermediate.dense",
        "trunk.ffn.layers.2": f"{_VIT}.output.dense",
        "pre_head": "vit.layernorm",
        "head": "classifier",
    },
    "whisper": {
        "audio.Conv_{j}": "model.encoder.conv{j+1}",
        "text.Embed_0": "model.decoder.embed_tokens",
        "{audio,text}.pos_embedding": f"model.{_SIDES}.embed_positions.weight",
        "{audio,text}.LayerNorm_0": f"model.{_SIDES}.layer_norm",
        **{
            "{audio,text}.ResidualBlock_{i}." + ours: "model.{encoder,decoder}.layers.{i}." + theirs
            for ours, theirs in {
                "LayerNorm_0": "self_attn_layer_norm",
                "MultiHeadDotProductAttention_0": "self_attn",
                "MlpBlock_0.Dense_{j}": "fc{j+1}",
            }.items()
        },
        "audio.ResidualBlock_{i}.LayerNorm_1": "model.encoder.layers.{i}.final_layer_norm",
        "text.ResidualBlock_{i}.LayerNorm_1": "model.decoder.layers.{i}.encoder_attn_layer_norm",
        "text.ResidualBlock_{i}.LayerNorm_2": "model.decoder.layers.{i}.final_layer_norm",
        "text.ResidualBlock_{i}.MultiHeadDotProductAttention_1": (
            "model.decoder.layers.{i}.encoder_attn"
        ),
    },
    "t5": Rules(
        {
            "token_embedder": "shared",
            "{enc,dec}.relpos": transpose(
                f"{_SIDES}.block.0.layer.0.SelfAttention.relative_attention_bias"
            ),
            "{enc,dec}.out_norm": f"{_SIDES}.final_layer_norm",
            "{enc,dec}.layers.self_attn.w{q,k,v,o}": (
                _SIDES + ".block.{i}.layer.0.SelfAttention.{q,k,v,o}"
            ),
            "dec.layers.cross_attn.w{q,k,v,o}": (
                "decoder.block.{i}.layer.1.EncDecAttention.{q,k,v,o}"
            ),
            "enc.layers.pre_{self,mlp}_norm": "encoder.block.{i}.layer.{0,1}.layer_norm",
            "dec.layers.pre_{self,cross,mlp}_norm": "decoder.block.{i}.layer.{0,1,2}.layer_norm",
            "enc.layers.mlp_{in,out}": "encoder.block.{i}.layer.1.DenseReluDense.{wi,wo}",
            "dec.layers.mlp_{in,out}": "decoder.block.{i}.layer.2.DenseReluDense.{wi,wo}",
        },
        ignore="*.EncDecAttention.relative_attention_bias.*",
    ),
    "gpt2": Rules(
        {
            "embed": "transformer.wte",
            "positions": "transformer.wpe.weight",
            "layers.{i}.{attention,ff}_norm": _GPT + ".ln_{1,2}",
            "layers.{i}.attention.to_q": part(transpose(f"{_GPT}.attn.c_attn"), 0, 3),
            "layers.{i}.attention.to_k": part(transpose(f"{_GPT}.attn.c_attn"), 1, 3),
            "layers.{i}.attention.to_v": part(transpose(f"{_GPT}.attn.c_attn"), 2, 3),
            "layers.{i}.attention.to_out": transpose(f"{_GPT}.attn.c_proj"),
            "layers.{i}.ff.{expand,contract}": transpose(_GPT + ".mlp.{c_fc,c_proj}"),
            "final_norm": "transformer.ln_f",
        },
        ignore="*.attn.bias",
    ),
    "mixtral": {
        "embedder": "model.embed_tokens",
        "stack.attn_norm": f"{_LAYER}.input_layernorm",
        "stack.attn.qkv": concat(*(f"{_LAYER}.self_attn.{each}_proj" for each in "qkv")),
        "stack.attn.out": f"{_LAYER}.self_attn.o_proj",
        "stack.moe_norm": f"{_LAYER}.post_attention_layernorm",
        "stack.moe.router": f"{_LAYER}.block_sparse_moe.gate",
        "stack.moe.{wi_0,wi_1,wo}": transpose(_EXPERT + ".{w1,w3,w2}.weight"),
        "out_norm": "model.norm",
        "unembed": "lm_head",
    },
    "tunix_llama3_fixed": _TUNIX_LLAMA,
    "tunix_qwen3": _TUNIX,
}
