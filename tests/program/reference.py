"""A perceptron in NumPy, in double precision."""

import numpy as np


def forward(weights, samples):
    """For `flatten dense relu ... dense`. Returns the input of each layer, and the output."""
    values = [samples.reshape(len(samples), -1).astype(float)]
    layers = len(weights) // 2
    for n in range(1, layers + 1):
        out = values[-1] @ weights[f"dense_{n}/weight"] + weights[f"dense_{n}/bias"]
        values.append(np.maximum(out, 0) if n < layers else out)
    return values


def log_softmax(logits):
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def loss(weights, samples, labels):
    return -log_softmax(forward(weights, samples)[-1])[np.arange(len(labels)), labels].mean()


def gradients(weights, samples, labels):
    *inputs, logits = forward(weights, samples)
    slope = (np.exp(log_softmax(logits)) - np.eye(logits.shape[1])[labels]) / len(labels)
    found = {}
    for n in range(len(inputs), 0, -1):
        found[f"dense_{n}/weight"] = inputs[n - 1].T @ slope
        found[f"dense_{n}/bias"] = slope.sum(axis=0)
        slope = slope @ weights[f"dense_{n}/weight"].T * (inputs[n - 1] > 0)
    return found
