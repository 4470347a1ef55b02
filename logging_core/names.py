"""What a metric's name means: which data it is about, what it measures, and which way is better.

`parse` splits a name into words and looks them up in one table of quantities. A name that the
table does not know has no direction. Every Python below `explog run` imports this module, so it
imports nothing, not even `re`.
"""

from __future__ import annotations

TIMER_PREFIX, RESOURCE_PREFIX = "timer/", "sys/"
VARIABLE_PREFIX = "variable/"
"""Before a score that the script picks its weights by, and does not report."""
SOURCE_PREFIXES = ("logged/", "printed/")
"""What capture puts before a name that the script gave to another logger, or printed."""

LOWER, NEITHER, HIGHER = -1, 0, 1

# How sure a printed word is to name a metric.
NONE = 0  # In a printed line it mostly means something else.
COMPANION = 1  # It counts only beside a metric.
LIKELY = 2  # It also names settings, so it needs a measured number or a line about progress.
SURE = 3

# Each entry is a quantity, followed by its other spellings: `dice=dsc`. An underscore stands
# between two words, `#` is any number and `$` the end of the name. If a name holds several
# quantities, the earliest row counts, so that `dice_loss` is a loss and `top1_error` an error.
_QUANTITIES = (
    (LOWER, SURE, "loss=losses=lossd=lossg=lossq=lossv=losspi"),
    (LOWER, SURE, "perplexity=ppl=pplx bpb=bpc=bpd nll wer mse=rmse mae"),
    (LOWER, LIKELY, "error=errors=err=errd=errg cross_entropy=ce=bce=xent cost recon kld"),
    (
        LOWER,
        LIKELY,
        "cer per_$ eer=veer fid lpips mape=smape=wmape mspe epe mpjpe brier ece msle=rmsle",
    ),
    (LOWER, LIKELY, "hausdorff=hd_95 chamfer crps mase rmsd abs_rel=sq_rel minade minfde niqe"),
    (LOWER, LIKELY, "nmse=nrmse mindcf=dcf=tdcf nme mpvpe=pve silog"),
    (LOWER, LIKELY, "l_pix=l_total=l_g=l_d"),  # These are BasicSR's losses.
    (LOWER, LIKELY, "rse=rrse rae ade fde assd=asd fpr=false_positive_rate=fall_out"),
    (LOWER, LIKELY, "fnr=false_negative_rate=miss_rate frr kid fvd fad mcd der ergas"),
    (LOWER, LIKELY, "bits_per_byte=bits_per_char=bits_per_character=bits_per_dim=bits_dim"),
    (LOWER, NONE, "distance=dist divergence=kl_div deviance hinge huber=log_cosh l_1=l_2 regret"),
    (LOWER, NONE, "ter mmd emd dtw davies_bouldin brisque info_lost"),
    (LOWER, NONE, "mean_rank=median_rank=mr_$=meanr=medr"),
    (LOWER, NONE, "false_positives false_negatives edit_rate ranked_probability patch_similarity"),
    (HIGHER, SURE, "accuracy=acc=aacc=allacc=bacc=macc=acc_norm f_1=mf_1 auc=auroc=rocauc"),
    (HIGHER, SURE, "accuracy=accuarcy=accuray=acuracy=accurary=accracy"),  # As people mistype it.
    (HIGHER, SURE, "miou psnr ssim reward bleu=sacrebleu rouge=rougel=rougelsum ndcg"),
    (HIGHER, LIKELY, "rewards=rew=return=returns=ep_ret=rewmean success accuracies=accs=accu"),
    (HIGHER, LIKELY, "rewards=r_avg=r_mean=avg_r=mean_r=ep_r=episode_r win_rate"),
    (HIGHER, LIKELY, "top_#=rank_1_$=rank_5_$=rank_10_$ precision=precisions=prec=p_@"),
    (HIGHER, LIKELY, "recall=recalls=r_@=rec_@=rec_at=sensitivity"),
    (HIGHER, LIKELY, "specificity f_score=f_measure=f_beta=fb_1=f_$ exact_match=exact=em pass_@"),
    (HIGHER, LIKELY, "map=ap=aps=apm=apl=maps=mapm=mapl ar aupr=auprc=prauc auc=roc"),
    (HIGHER, LIKELY, "hit_rate=hit_ratio=hit=hits=hr mrr=reciprocal_rank mpa uar uas las wa ua oa"),
    (HIGHER, LIKELY, "dice=dsc=mdice iou=jaccard=jaccard_index=mean_iu pck meteor cider chrf"),
    (HIGHER, LIKELY, "nmi ari=rand_index r_2=r_²=r_squared silhouette purity pq nds mota hota"),
    (HIGHER, LIKELY, "correlation=corr=corrcoef=pearson=pearsonr=spearman=spearmanr=pcc"),
    (HIGHER, LIKELY, "mcc=matthews kendall concordance=c_index=concordance_index=ccc idf_1"),
    (HIGHER, LIKELY, "plcc=srcc=srocc=krcc=krocc kappa=qwk likelihood pesq stoi=estoi"),
    (HIGHER, LIKELY, "snr=snri=sisnr=sisnri sdr=sdri=nsdr=sisdr=sisdri d_prime"),
    (HIGHER, NONE, "tpr=true_positive_rate tnr=true_negative_rate ppv npv mutual_information"),
    (
        HIGHER,
        NONE,
        "spice mos sharpe neg_log_loss dcg panoptic_quality=speech_quality=image_quality",
    ),
    (HIGHER, NONE, "intelligibility information_fidelity ic=rank_ic icir=rank_icir"),
    (HIGHER, NONE, "true_positives true_negatives structural_similarity cosine_similarity"),
    (HIGHER, NONE, "signal_noise=signal_to_noise signal_distortion"),
    (HIGHER, NONE, "intersection_over_union=distance_intersection"),
    (HIGHER, LIKELY, "score=scores @_#"),
    (NEITHER, SURE, "elbo"),  # It is printed with either sign.
    (NEITHER, LIKELY, "entropy kl objective"),
    (NEITHER, COMPANION, "lr=learning_rate grad_norm=gradient_norm=gnorm mfu tps tflops"),
    (NEITHER, COMPANION, "box obj cls ep_len_mean explained_variance"),
)
_REWARDS = ("reward", "rewards")
# Scripts seldom compute these on training batches, so they judge a run even without `val`.
_FINAL_SCORES = (
    *_REWARDS,
    *("success", "win_rate", "map", "bleu", "rouge", "meteor", "cider", "ndcg", "hit_rate"),
    *("mrr", "fid", "nmi", "ari", "purity", "silhouette"),
)
_SPLITS = {
    "train": "train training trn",
    "val": "val vali valid vaild validate validating validation dev holdout heldout "
    "eval evaluate evaluating evaluation",
    "test": "test testing tst",
}
# These say so only right beside a quantity, as in `va_loss`.
_SHORT_SPLITS = {"tr": "train", "va": "val", "vl": "val", "cv": "val", "te": "test", "ts": "test"}
# Each English word is followed by its Chinese, Japanese and Korean ones.
_TRANSLATIONS = """
    train=训练=訓練=学習=훈련=학습 val=验证=驗證=検証=검증 dev=开发 eval=评估=評価=평가
    test=测试=測試=テスト=테스트 loss=损失=損失=损失函数=손실 error=误差=誤差=错误率
    accuracy=准确率=準確率=正确率=准确度=准确性=精度=正解率=정확도 recall=召回率=查全率
    precision=精确率=精确度=精准率=查准率 mse=均方误差 rmse=均方根误差 mae=平均绝对误差
    perplexity=困惑度 iou=交并比 cer=字错率=字符错误率 wer=词错率 reward=奖励=報酬=보상
    return=回报 success=成功率 score=分数=得分 best=最佳=最优=最好=最高=最低=최고
    mean=平均=평균 total=总 final=最终 lr=学习率=学習率=학습률 amp=混合精度 weight=权重
    std=标准差 class=类别 results=结果=指标 time=时间=耗时=用时 s=秒 epoch=轮=轮次=轮数
    step=步=步数 batch=批次 iteration=迭代 episode=回合 is=为=是 on=在 saving=保存
    loading=加载 model=模型 current=当前 done=完成=结束 =集=的=上=值=整体"""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# These make a setting or a time of a quantity: `clip_loss` is a metric, but `loss_clip` is not.
_SETTING_BEFORE = _set("lambda weight weights coef coeff thresh threshold num timer")
_SETTING_AFTER = _set(
    "lambda weight weights coef coeff coefficient thr thres thresh threshold scale scaler scaling "
    "factor alpha beta gamma margin eps tol tolerance patience smoothing clip steps epochs iters "
    "every interval freq window type fn func function mode size count decay time ms sec secs"
)
# And these a figure that has no better way, such as its spread.
_FIGURE_BEFORE = _set("std stdev stddev stderr time runtime throughput latency memory grad")
_FIGURE_AFTER = _FIGURE_BEFORE | _set(
    "var variance num norm len length values rejected clipfrac entropy approx lr learning "
    "drop diff difference delta gap change bound range"
)
# They are the quantity itself in `dice_coef`.
_COEFFICIENTS = ("dice", "iou", "correlation", "mcc", "kappa", "silhouette", "concordance")
# A word without a mark between its parts may begin or end with these, as `valdice` or `dloss`.
_GLUED_STARTS = (
    *("train", "valid", "val", "eval", "test", "dev"),
    *("average", "avg", "mean", "best", "min", "max", "std", "micro", "macro"),
)
_GLUED_ENDS = _set("reward rewards return returns epret rewmean score error likelihood entropy")
# One letter is enough before these, as in `dloss` or `mauc`, but `terror` is no error.
_SURE_ENDS = _set("loss losses accuracy acc auc psnr ssim mae mse recall precision ppl")
_PROGRESS = _set("epoch epochs step steps time runtime second seconds")
_PARTS = _set("class classes category label labels layer layers")
MEANS = _set("mean avg average running moving rewmean")
_FIGURES = MEANS | _set("best min max median")
_EPISODE = _set("episode episodic ep")
_LONGEST_SPELLING = 3
_LONGEST_WORD = 100
_MAX_REMEMBERED = 16_384

_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words.split()}
_NO_QUALIFIERS = {
    *_SPLIT_OF,
    *MEANS,
    *_set("logged printed scalars metrics total overall all final top macro"),
}
# Of two rows that have a spelling, the earlier counts: `meanr` is a rank, and not `mean_r`.
_SPELLINGS = {
    key: (row, entry.partition("=")[0])
    for row, (_, _, entries) in reversed(list(enumerate(_QUANTITIES)))
    for entry in entries.split()
    for spelling in entry.split("=")
    for key in (spelling, spelling if spelling.startswith("l_") else spelling.replace("_", ""))
}
_BEGINNINGS = {
    spelling.partition("_")[0]
    for spelling, (row, _) in _SPELLINGS.items()
    if _QUANTITIES[row][1] >= LIKELY
}
_ENGLISH = sorted(
    (
        (word, entry.partition("=")[0])
        for entry in _TRANSLATIONS.split()
        for word in entry.split("=")[1:]
    ),
    key=lambda pair: -len(pair[0]),
)
_parsed: dict[str, Name] = {}

SPLIT = "|".join(sorted(_SPLIT_OF, key=len, reverse=True))
"""A regular expression for the words that say which data a value is about."""
METRIC_HINTS = (
    *(spelling for spelling, (row, _) in _SPELLINGS.items() if _QUANTITIES[row][1] == SURE),
    *("iou", "dice"),
)
"""A Python that shows no other sign of a run starts capture when it prints one of these."""


class Name:
    """What `parse` has found in a name."""

    words: tuple[str, ...] = ()
    """In lower case: `valTop1Acc` has val, top, 1 and acc."""
    split = ""
    """`train`, `val`, `test`, or empty if the name does not say."""
    split_word = ""
    """The split as the name spells it, such as `dev`."""
    quantity = ""
    """The first spelling of its entry in the table, or empty if it has none."""
    direction = NEITHER
    certainty = NONE
    """How sure the quantity is to be a metric when it is printed."""
    ends_with_quantity = False
    """Whether nothing but a number follows it."""
    qualifiers = 0
    """How many words narrow it down, as `liver` does in `mean_val_dice_liver`."""
    is_setting = False
    """Whether the other words make a setting of the quantity, as in `loss_weight`."""


def parse(name: str) -> Name:
    """Return what a name says, in any case and with any marks between its words."""
    if (found := _parsed.get(name)) is None:
        if len(_parsed) >= _MAX_REMEMBERED:
            _parsed.clear()
        found = _parsed[name] = _parse(name)
    return found


def direction(name: str) -> int:
    """Return 1 if higher values are better, -1 if lower ones are, or 0 if that is not known."""
    return parse(name).direction


def own_split(name: str) -> str:
    """Return the word in a name that says which data it is about, if it has one."""
    return parse(name).split_word


def words_but_split(column: str) -> set[str]:
    """Return what `Validation/NDCG@10` and `test_ndcg@10` have in common."""
    return {word for word in parse(plain_name(column)).words if word not in _SPLIT_OF}


def is_held_out(name: str) -> bool:
    return parse(name).split in ("val", "test")


def is_loss(name: str) -> bool:
    """Tell whether a value is a loss as it stands now, and not the best so far."""
    found = parse(name)
    is_record = "best" in found.words or "_min_loss" in "_".join(("", *found.words))
    return found.quantity == "loss" and found.direction == LOWER and not is_record


def is_reward(name: str) -> bool:
    """Tell whether a value is what an agent has earned, which games call the score."""
    found = parse(name)
    others = set(parse(name.rpartition("/")[2]).words) - MEANS - {"score"}
    is_game_score = found.quantity == "score" and others <= {"episode", "episodic"}
    return found.direction == HIGHER and (found.quantity in _REWARDS or is_game_score)


def is_evaluated_episode(name: str) -> bool:
    """Tell whether a value is the return of one of the episodes by which an agent is evaluated."""
    return is_episode(name) and is_held_out(name) and not _EPISODE.isdisjoint(parse(name).words)


def is_episode(name: str) -> bool:
    """Tell whether a value is one return, so that several at a step count by their mean."""
    return is_reward(name) and _FIGURES.isdisjoint(parse(name).words)


def is_result(name: str) -> bool:
    """Tell whether a value says how good the model is, beyond its fit to the training data."""
    found = parse(name)
    is_final = (found.quantity in _FINAL_SCORES or is_reward(name)) and found.split != "train"
    return bool(found.direction) and (is_final or is_held_out(name))


def may_be_score(name: str) -> bool:
    """Tell whether a name without a split is a score. An epoch's loss may be the training's."""
    found = parse(name)
    return is_headline(name) and not found.split and found.quantity not in ("loss", "cross_entropy")


def is_headline(name: str) -> bool:
    """Tell whether a value judges the whole model, and not one of many classes or layers."""
    pieces = _split_at(name.lower(), "_/. [")
    numbered = {pieces[at] for at, after in enumerate(pieces[1:]) if after[:1].isdigit()}
    is_numbered = bool(numbered - {"top", "rank"})
    words = [word for word in parse(name).words if word != "per"]
    parts = (at for at, word in enumerate(words) if word in _PARTS)
    is_part = any(MEANS.isdisjoint(words[max(at - 1, 0) : at + 2]) for at in parts)
    return bool(direction(name)) and not (is_part or is_numbered)


def is_about_weights(name: str) -> bool:
    """Tell whether a value may be a score, rather than say how far or how fast the run goes."""
    found = parse(name)
    is_progress = found.split == "train" or found.quantity == "lr" or _PROGRESS & {*found.words}
    return is_result(name) or not is_progress


def is_hint(letters: str) -> bool:
    """Tell whether a printed line with this run of letters may have a metric."""
    return letters in _BEGINNINGS or parse(letters).certainty >= LIKELY


def plain_name(column: str) -> str:
    """Return a column's name as the script gave it."""
    return column.partition("/")[2] if column.startswith(SOURCE_PREFIXES) else column


def in_english(text: str) -> str:
    """Translate the words that matter, each between spaces."""
    for foreign, english in () if text.isascii() else _ENGLISH:
        text = text.replace(foreign, f" {english} ")
    return text


def joined(*words: str | None) -> str:
    """Join printed words into a name."""
    name = "_".join("val" if word == "vali" else word.rstrip(".") for word in words if word)
    return "_".join(filter(None, _split_at(name, "-_ ()%")))


def in_split(name: str, split: str) -> str:
    """Keep the `loss` of a line about test data apart from the training loss."""
    if not split or split.startswith("train") or own_split(name):
        return name
    if parse(name).quantity in ("lr", "grad_norm"):  # They are about no data.
        return name
    word, _, rest = split.partition(" ")
    short = {"validat": "val", "testing": "test", "evaluat": "eval"}.get(word[:7], word)
    return joined(short, rest, name)


def with_split(name: str, split: str) -> str:
    """Return a name as that of other data: `val_acc` becomes `test_acc`, and so does `acc`."""
    own = own_split(name)
    start = name.lower().rfind(own) if own else -1
    return f"{split}_{name}" if start < 0 else name[:start] + split + name[start + len(own) :]


def _parse(text: str) -> Name:
    name = Name()
    if text.startswith((TIMER_PREFIX, RESOURCE_PREFIX, "phase/")):
        return name
    name.words = words = tuple(part for word in _words(in_english(text)) for part in _unglued(word))
    name.split_word = _split_word(words)
    name.split = _SPLIT_OF.get(name.split_word, "")
    if not (found := _quantities(words)):
        return name
    row, name.quantity, start, stop = min(found, key=lambda each: each[0])
    beside = {*words[max(start - 1, 0) : start], *({*words[stop : stop + 1]} - {"cv"})}
    if (short := beside & _SHORT_SPLITS.keys()) and _QUANTITIES[row][0] and not name.split:
        name.split_word, name.split = min(short), _SHORT_SPLITS[min(short)]
    name.certainty = max(_QUANTITIES[each[0]][1] for each in found)
    name.ends_with_quantity = all(map(str.isdigit, words[stop:]))
    before, after = set(words[:start]), set(words[stop:])
    name.qualifiers = sum(word.isalpha() for word in (before | after) - _NO_QUALIFIERS)
    name.qualifiers += stop - start - 1 if name.quantity == "loss" else 0  # As in `loss_d`.
    if name.quantity in _COEFFICIENTS:
        after -= {"coef", "coeff", "coefficient"}
    # A word that only qualifies another, as in `loss_time_series`, is not what the name is about.
    last = next((word for word in reversed(words) if word.isalpha() and word not in _SPLIT_OF), "")
    name.is_setting = bool(before & _SETTING_BEFORE or after & _SETTING_AFTER & {last})
    if not (name.is_setting or before & _FIGURE_BEFORE or after & _FIGURE_AFTER):
        name.direction = _QUANTITIES[row][0]
    if before & {"neg", "negative"} and name.quantity in ("error", "brier", "likelihood"):
        name.direction *= -1
    return name


def _words(name: str) -> list[str]:
    """Split at marks, around numbers and `@`, and where the case changes, as in `valMSELoss`."""
    words: list[str] = []
    last = " "
    for letter, following in zip(name, name[1:] + " ", strict=False):
        if letter.isdigit():
            goes_on = last.isdigit()
        elif letter.isupper():  # The `s` of `APs` is no word.
            goes_on = last.isupper() and (not following.islower() or following == "s")
        else:
            goes_on = letter.isalpha() and last.isalpha()
        if goes_on:
            words[-1] += letter
        elif letter.isalnum() or letter == "@":
            words.append(letter)
        last = letter
    return [word.lower() for word in words]


def _unglued(word: str) -> tuple[str, ...]:
    if word in _SPELLINGS or word in _SPLIT_OF or not 4 <= len(word) <= _LONGEST_WORD:
        return (word,)
    start = next(filter(word.startswith, _GLUED_STARTS), "")
    rest = _unglued(word[len(start) :]) if start else ()
    if rest and (rest[-1] in _SPELLINGS or rest == ("f",)):  # The `1` of `valf1` is the next word.
        return start, *rest
    for end in _GLUED_ENDS | _SURE_ENDS:
        if word.endswith(end) and len(word) - len(end) > (end in _GLUED_ENDS):
            return word.removesuffix(end), end
    return (word,)


def _split_word(words: tuple[str, ...]) -> str:
    """The last one counts, as in `train/val_loss`, but `test/eval_loss` is about test data."""
    found = ""
    for before, word in zip(("", *words), words, strict=False):
        word = before + word if word == "out" else word
        if word in _SPLIT_OF and (before, word) != ("std", "dev"):
            found = found if _SPLIT_OF.get(found) == "test" else word
    return found


def _quantities(words: tuple[str, ...]) -> list[tuple[int, str, int, int]]:
    """Return each quantity's row and name, and the range of its words. Longer spellings win."""
    found, start, words = [], 0, (*words, "$")
    while start < len(words):
        for stop in range(min(start + _LONGEST_SPELLING, len(words)), start, -1):
            part = words[start:stop]
            numbered = "_".join("#" if word.isdigit() else word for word in part)
            keys = "_".join(part), "".join(part), numbered
            if entry := next(filter(None, map(_SPELLINGS.get, keys)), None):
                found.append((*entry, start, stop))
                break
        start = stop
    return found


def _split_at(text: str, marks: str) -> list[str]:
    for mark in marks[1:]:
        text = text.replace(mark, marks[0])
    return text.split(marks[0])
