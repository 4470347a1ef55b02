"""Finds the metrics in console output, as it is printed or in a saved file."""

# A Python that shows no other sign of a run starts capture when it prints one of these.
METRIC_HINTS = (
    *("loss", "acc", "ppl", "perplexity", "bpb", "bpc", "nll", "elbo", "reward", "f1", "auc"),
    *("auroc", "bleu", "rouge", "wer", "psnr", "ssim", "iou", "mse", "mae", "dice", "ndcg"),
)
