import optax


def nesterov(learning_rate, weight_decay, mask, momentum=0.9):
    """`learning_rate` is this step's, and `mask` marks the parameters that should decay."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay, mask),
        optax.sgd(learning_rate, momentum, nesterov=True),
    )
