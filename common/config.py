"""The settings of a model and of a run, as plain data that nobody changes."""

from dataclasses import dataclass, field

PRECISIONS = ("auto", "fp32", "tf32", "bf16", "fp16", "fp8")


@dataclass(frozen=True)
class ModelConfig:
    """What the model computes. The names are those of the book's GPT_CONFIG_124M."""

    vocab_size: int
    context_length: int
    emb_dim: int
    n_heads: int
    n_layers: int
    drop_rate: float = 0.0
    qkv_bias: bool = False
    tie_head: bool = False  # OpenAI's GPT-2 uses one matrix as tok_emb and as out_head
    arch: str = "gpt2"  # model.py; or "qwen3", "qwen2" or "llama", which are all qwen3.py
    exact_gelu: bool = False  # nanoGPT's models were trained with it
    # Open models differ in these. None means what qwen3.py gives a model of our own.
    n_kv_heads: int | None = None
    head_dim: int | None = None
    hidden_dim: int | None = None  # the width inside the feed-forward layer
    norm_eps: float | None = None
    rope_base: float | None = None
    rope_stretch: tuple[float, ...] | None = None  # Llama 3's four numbers: see rope_angles
    lora_rank: int = 0  # above 0, the blocks have adapters and all else is frozen

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.emb_dim // self.n_heads


@dataclass(frozen=True)
class Speedups:
    """How it is computed. None of these changes the mathematics; all off is the book's way."""

    mask_on_the_fly: bool = False
    native_layers: bool = False
    fused_attention: bool = False
    fast_dropout: bool = False
    pad_vocab: bool = False
    chunked_loss: bool = False
    onednn: bool = False
    recompute_gelu: bool = False
    activation_checkpointing: bool = False
    fused_optimizer: bool = False
    pin_memory: bool = False
    reuse_memory: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    cast_frozen: bool = False
    share_prefix: bool = False
    tuned_kernels: bool = True  # run the others in their forms from kernels/, where those exist


@dataclass(frozen=True)
class Preset:
    n_layers: int
    n_heads: int
    emb_dim: int
    context_length: int
    batch_size: int
    lr: float
    steps: int
    muon_lr: float | None = None  # where a rate was found that suits Muon better than `lr`


PRESETS = {  # layers, heads, width and context length
    "tiny": Preset(4, 4, 128, 128, batch_size=8, lr=1.5e-3, steps=250, muon_lr=6e-3),
    "small": Preset(4, 4, 256, 256, batch_size=8, lr=1e-3, steps=500),
    "124m": Preset(12, 12, 768, 1024, batch_size=32, lr=6e-4, steps=1000),
    "355m": Preset(24, 16, 1024, 1024, batch_size=32, lr=3e-4, steps=1000),
    "774m": Preset(36, 20, 1280, 1024, batch_size=32, lr=2.5e-4, steps=1000),
    "1558m": Preset(48, 25, 1600, 1024, batch_size=32, lr=2e-4, steps=1000),
}


@dataclass(frozen=True)
class Recipe:
    """The choices that change what is learnt, rather than how fast it is computed."""

    gpt2_init: bool  # GPT-2's small first weights; otherwise PyTorch's default ones
    decay_lr: bool  # warm up, then decay; otherwise constant
    decay_all: bool  # weight decay on gains and biases too
    beta2: float
    clip: float  # 0 means no clipping
    dropout: float
    lr: float | None  # None means the preset's
    beta1: float = 0.9


RECIPES = {  # the first three values are gpt2_init, decay_lr and decay_all
    "book": Recipe(False, False, True, beta2=0.999, clip=0.0, dropout=0.1, lr=5e-4),
    "tuned": Recipe(True, True, False, beta2=0.95, clip=1.0, dropout=0.0, lr=None),
    "modern": Recipe(True, True, False, beta2=0.95, clip=1.0, dropout=0.0, lr=None, beta1=0.8),
}


@dataclass(frozen=True)
class RunConfig:
    """A training run with every default filled in. flags/options.py explains the fields."""

    preset: str | None
    init_from: str | None
    model: ModelConfig
    speedups: Speedups
    data: list[str]
    encoding: str | None
    tokenizer: str
    context_length: int  # of the training windows; a pretrained model may allow more
    batch_size: int
    micro_batch_size: int
    steps: int
    dry_run: bool
    seed: int
    recipe: str
    optimizer: str
    lr: float
    warmup_steps: int
    weight_decay: float
    clip: float
    eval_every: int
    eval_tokens: int
    save_every: int | None  # None means every five minutes
    schedule: str | None = None  # cosine, linear or constant; None goes by the recipe's decay_lr
    final_lr_share: float = 0.1
    shift_windows: bool = False
    computed_order: bool = False  # the text has too many windows to shuffle a list of them
    text_field: list[str] = field(default_factory=list)
    val_data: list[str] = field(default_factory=list)
    val_tokens: int | None = None
    max_tokens: int | None = None
    reader: int = 3  # the version of the rules by which files became tokens
    vocab_size: int | None = None  # the size that was asked of a tokenizer learnt from the text
    minutes: float | None = None  # the time that `steps` was chosen to fill
    target_loss: float | None = None
    keep_every: int = 0
    task: str | None = None
    task_data: str | None = None
    precision: str | None = None  # None in a checkpoint of format 2, which did not record it
    device_type: str | None = None
    instructions: list[str] = field(default_factory=list)  # in place of `data`
    template: str | None = None
    pace: tuple[int, ...] = ()  # under --minutes: the steps at which each part of the decay ends
    share_spelling: bool = False
    average_weights: bool = False
    soften: float = 1.0  # the factor by which the logits shrink after the last step
    prompt_field: list[str] = field(default_factory=list)
    answer_field: str | None = None
    system: str | None = None
    teach_copying: bool = False

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.context_length

    def dropout_seed(self, step: int, rank: int) -> int:
        """A seed for each step and rank. So a resumed run has no random state to restore."""
        return (self.seed * 2_654_435_761 + step * 65_537 + rank) % 2**32
