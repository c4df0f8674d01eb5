"""The model, and an objective for each task."""

from peft import LoraConfig, get_peft_model
from sklearn.metrics import accuracy_score, f1_score
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel
from tweets import BACKBONE, CLASSES, NO_LABEL, REVISION

import fedpareto


class Encoder(nn.Module):
    """A frozen backbone with shared adapters, and a linear head for each task."""

    def __init__(self, outputs):
        super().__init__()
        backbone = AutoModel.from_pretrained(BACKBONE, revision=REVISION, add_pooling_layer=False)
        lora = LoraConfig(r=8, lora_alpha=16, target_modules=["query", "value"])
        self.backbone = get_peft_model(backbone, lora).eval()  # it trains without dropout
        width = backbone.config.hidden_size
        self.heads = nn.ModuleDict({task: nn.Linear(width, n) for task, n in outputs.items()})

    def forward(self, input_ids, attention_mask):
        tokens = self.backbone(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(2)
        mean = (tokens * mask).sum(1) / mask.sum(1)
        return {task: head(mean) for task, head in self.heads.items()}


def build(input_shape, outputs):
    return Encoder(outputs)


def classification(task):
    def answers(output, batch):
        known = batch[task] != NO_LABEL
        return batch[task][known], output[task][known].argmax(1)

    return fedpareto.Objective(
        lambda output, batch: F.cross_entropy(output[task], batch[task]),
        metrics={
            "accuracy": fedpareto.Metric(answers, accuracy_score),
            "macro_f1": fedpareto.Metric(
                answers, lambda y, guess: f1_score(y, guess, average="macro")
            ),
        },
        outputs=CLASSES[task],
    )


emotion, irony, sentiment = map(classification, CLASSES)
