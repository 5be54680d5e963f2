"""A Hugging Face classifier, with no wrapper. The picture sets familiar texts beside garbled ones.

With --data, a pretrained model gets a Bayesian head, and all below it stays frozen. With none, a
tiny BERT learns generated topics, and is Bayesian throughout.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pyro
import torch
import transformers
from study.tasks import WORDS, topics
from torch import Tensor, nn

from bayes_avu import AvUCElbo, BayesianClassifier, fit_avuts, metrics, plots, predict

Texts = dict[str, Tensor]


def generated() -> tuple[nn.Module, Texts, Tensor]:
    words, labels = topics(6000)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=1, num_labels=4, **sizes)
    texts = {"input_ids": words, "attention_mask": torch.ones_like(words)}
    return transformers.BertForSequenceClassification(config), texts, labels


def read(table: Path, model: str) -> tuple[nn.Module, Texts, Tensor]:
    rows = pd.read_csv(table).sample(frac=1, random_state=0)
    labels, names = pd.factorize(rows["label"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = tokenizer(list(rows["text"]), padding=True, truncation=True, return_tensors="pt")
    kind = transformers.AutoModelForSequenceClassification
    net = kind.from_pretrained(model, num_labels=len(names), use_safetensors=True)
    net.base_model.requires_grad_(False)  # Only what trains becomes Bayesian.
    return net, dict(texts), torch.tensor(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a CSV file with the columns text and label")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--out", type=Path, default="text.png")
    options = parser.parse_args()
    pyro.set_rng_seed(0)
    net, texts, labels = read(options.data, options.model) if options.data else generated()

    def batch(rows: Tensor) -> tuple[Texts, Tensor]:
        return {name: tensor[rows] for name, tensor in texts.items()}, labels[rows]

    count = len(labels)
    train, validation, test = torch.arange(count).tensor_split([count * 3 // 5, count * 4 // 5])
    bnn = BayesianClassifier(net, dataset_size=len(train))
    svi = pyro.infer.SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 3e-3}), AvUCElbo())
    for rows in torch.randint(len(train), (options.steps, 32)):
        svi.step(*batch(rows))

    calibration = fit_avuts(predict(bnn, batch(validation)))
    x, y = batch(test)
    familiar = predict(bnn, (x, y), calibration=calibration)
    # Each word comes from another text.
    mixed = x["input_ids"].gather(0, torch.randint(len(y), x["input_ids"].shape))
    garbled = predict(bnn, x | {"input_ids": mixed}, calibration=calibration)
    print(f"accuracy {metrics.accuracy(familiar):.1%}, ECE {metrics.ece(familiar):.1%}")
    plots.uncertainty_histogram(familiar, garbled)
    plt.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
