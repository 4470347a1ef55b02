"""Says which printed names are metrics, and which data they are about. All is in lower case."""

import re
from functools import cache, lru_cache

# Every process imports this, and most never print a metric.
compiled = cache(re.compile)

# How sure a name is to be a metric.
NONE = 0
COMPANION = 1  # It counts only beside a metric.
LIKELY = 2  # It also names settings, so it needs a measured number or a line about progress.
SURE = 3

_SURE = (
    r"[a-z]*(loss(es|[dgqv]|pi)?|accuracy)|(train|val|valid|test|dev|avg|best|[abm])?acc|ppl"
    r"|perplexity|bp[bcd]|nll|elbo|reward|f1|auc|auroc|(sacre)?bleu|rouge(l|lsum)?|wer|psnr|ssim"
    r"|miou|r?mse|mae|ndcg"
)
_LIKELY = (
    r"[a-z]*(rewards?|returns?|epret|rewmean|score|error|likelihood|entropy)|rew|success|errors"
    r"|(train|val|test)?err[dg]?|top[15]|prec|precision|recall|sensitivity|specificity|fmeasure"
    r"|m?ap[sml]?|ar|aupr?c?|(m|mean)?(dice|iou)|meaniu|dsc|jaccard|hr|hits?|mrr|r2|em|exact|[ce]er|fid"
    r"|lpips|s?mape|meteor|cider|mcc|kappa|(pearson|spearman)r?|corr|epe|mpjpe|pck|nmi|ari|pesq"
    r"|stoi|(n|si)?s[dn]ri?|[psk][lr]o?cc|l(?=_pix|_total|_[gd]_)|fb(?=1)|cost|objective|b?ce|xent|kld?|recon|accs|accuracies|[pr](?=@)|(rank|top)(?=_[15]$)"
)
# The first words also begin names such as `f1` and `r@10`.
_HINT = rf"[flpr]|fb|top|rank|correct|{_SURE}|{_LIKELY}"
_COMPANION = (
    r"(^|_)(lr|learning_rate|grad_norm|gnorm|mfu|tps|tflops|box|obj|cls|ep_len_mean"
    r"|explained_variance)(_?\d+)?$|^l_"
)
# Names of settings: `clip_loss` is a metric, but `loss_clip` and `target accuracy` are not.
_SETTING = (
    r"(^|_)(lambda|weights?|w|coeff?|thresh(old)?|target|goal|expected|desired|required|use|using"
    r"|num|n|grad(?:ient)?(?=_acc)|packet|computing|calculating|self|args|cfg|config|nms"
    r"|(time|total|memory)(?=_cost)|(mixed|half)(?=_prec)|cache|(std|standard)(?=_err))_"
    r"|_(scal(e|er|ing)|weights?|w|coeff?(icient)?|factor|lambda|alpha|beta|gamma|margin|eps"
    r"|(?<!hit_)ratio|thr(es(h(old)?)?)?|tol(erance)?|target|goal|patience|smoothing|clip|steps"
    r"|epochs|iters|every|interval|freq|window|type|fn|func(tion)?|mode|size|dim|count|idx|index|id"
    r"|time|ms|s|secs?|decay|code|temp(erature)?|gain|bonus|prob)\d*$"
)
SPLIT = (
    r"train(?:ing)?|vali?|valid(?:ation|ating|ate)?|test(?:ing)?|eval(?:uat(?:e|ion|ing))?"
    r"|dev"
)
COUNTER = r"(?:mini-?)?batch(?:es)?|epochs?|steps?|iter(?:ation)?s?|episodes?|updates?|round"
_OWN_SPLIT = rf"(?:^|[_/.])({SPLIT})(?:$|[_/.]|loss|acc|err)"
_HAS_NO_SPLIT = ("lr", "learning_rate", "grad_norm", "gnorm")
_SHORT_SPLIT = {"validat": "val", "testing": "test", "evaluat": "eval"}


def normal(*words: str | None) -> str:
    """Join printed words into a name."""
    name = "_".join("val" if word == "vali" else word.rstrip(".") for word in words if word)
    return re.sub(r"[-_ ()%]+", "_", name).strip("_")


@lru_cache(maxsize=4096)
def is_hint(word: str) -> bool:
    """Tell whether a line with this run of letters may have a metric."""
    return bool(compiled(_HINT).fullmatch(word))


@lru_cache(maxsize=4096)
def certainty(last: str, name: str) -> int:
    """Say how sure `name` is to be a metric, given the `last` of its words as they were printed."""
    flat = compiled("[/@.]").sub("_", name)
    if compiled(_SETTING).search(flat):
        return NONE
    for level, words in ((SURE, _SURE), (LIKELY, _LIKELY)):
        if compiled(rf"(^|[_/.])({words})\d*($|[_/@.])").search(normal(last)):
            return LIKELY if compiled(r"[a-z]\.[a-z]").search(last) else level
    return COMPANION if compiled(_COMPANION).search(flat) else NONE


@lru_cache(maxsize=1024)
def own_split(name: str) -> str:
    """Return the word in a name that says which data it is about, if it has one."""
    found = compiled(_OWN_SPLIT).search(name)
    return found[1] if found else ""


def is_held_out(name: str) -> bool:
    return own_split(name)[:5] not in ("", "train")


@lru_cache(maxsize=1024)
def in_split(name: str, split: str) -> str:
    """Keep the `loss` of a line about test data apart from the training loss."""
    if not split or split.startswith("train") or name in _HAS_NO_SPLIT or own_split(name):
        return name
    word, _, rest = split.partition(" ")
    return normal(_SHORT_SPLIT.get(word[:7], word), rest, name)
