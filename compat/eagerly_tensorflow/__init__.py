"""TensorFlow's remote-eager protocol, in both directions. It does not need TensorFlow itself.

`serving` lets TensorFlow's clients use an eagerly worker, and `driving` lets eagerly's client use TensorFlow's servers.
"Stock" means TensorFlow's own client or server.
"""
