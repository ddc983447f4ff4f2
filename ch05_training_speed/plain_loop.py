"""Chapter 5's training loop, with nothing added. The chapter measures it, and makes it faster."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.model import GPTModel
from common.text.corpus import builtin_text
from common.text.tokenizer import load_tokenizer

GPT_CONFIG: dict = {"vocab_size": 50257, "context_length": 1024, "emb_dim": 128}
GPT_CONFIG |= {"n_heads": 4, "n_layers": 4, "drop_rate": 0.0, "qkv_bias": False}


def main(num_epochs: int = 3) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    tokens = torch.tensor(load_tokenizer("gpt2").encode(builtin_text()).tolist())
    windows = tokens.unfold(0, GPT_CONFIG["context_length"] + 1, GPT_CONFIG["context_length"])
    train_loader = DataLoader(TensorDataset(windows[:, :-1], windows[:, 1:]), batch_size=1)

    torch.manual_seed(123)
    model = GPTModel(GPT_CONFIG).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, weight_decay=0.1)
    for epoch in range(num_epochs):
        for input_batch, target_batch in train_loader:
            input_batch, target_batch = input_batch.to(device), target_batch.to(device)
            optimizer.zero_grad()
            loss = model(input_batch, target_batch)  # what the book's calc_loss_batch returns
            loss.backward()
            optimizer.step()
        print(f"Epoch {epoch + 1}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
