name: soft_labels
