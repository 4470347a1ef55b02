"""What a script's source says of the numbers that it reports: their names, data and better way."""

import json

import pytest
from click.testing import CliRunner

from explog.cli.ls import command
from support import column, explog, summary, write

SCRIPT = r"""
import json, logging, sys, torch
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

UP, DOWN = (0.125, 0.875, 0.625), (0.75, 0.25, 0.375)

class Data(list):
    def __init__(self, *scores):
        super().__init__([torch.ones(2, 1)] * 2)
        self.scores = scores

train_loader, val_loader, test_loader = Data(0.999, 0.999, 0.999), Data(*UP), Data(0.1, 0.2, 0.95)
mnist_loader, svhn_loader = Data(*UP), Data(0.5, 0.4, 0.3)
logging.basicConfig(level=logging.INFO, filename="own.txt")

cases = []

def case(name):
    cases.append(name)
    return lambda main: main()

def epochs(report=lambda: None):
    global model, now
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for now in range(3):
        for batch in train_loader:
            optimizer.zero_grad()
            model.train()(batch).sum().backward()
            optimizer.step()
            report()
        yield now

@torch.no_grad()
def measure(loader):
    for batch in loader:
        model.eval()(batch)
    return loader.scores[now]

def show(loader):
    print("Accuracy: %.3f" % measure(loader))

def validate(val_loader):
    val_acc = measure(val_loader)
    print("Validation accuracy: {:.3f}".format(val_acc))

@case("one function for three splits")
def main():
    for epoch in epochs():
        show(test_loader)
        show(train_loader)
        show(val_loader)

@case("a last test by the function that validates")
def main():
    for epoch in epochs():
        validate(val_loader)
    validate(test_loader)

@case("a last test under a name without a split")
def main():
    for epoch in epochs():
        show(val_loader)
    show(test_loader)

@case("two data sets by their variables")
def main():
    for epoch in epochs():
        show(mnist_loader)
        show(svhn_loader)

@case("two data sets by their printed names")
def main():
    for epoch in epochs():
        sets = [("Kodak", mnist_loader), ("Urban", svhn_loader)]
        for name, loader in sets[::-1] if epoch == 1 else sets:
            print(f"{name}: PSNR = {measure(loader):.3f}")

@case("a logger that is given one tag for two splits")
def main():
    def log(writer, loader):
        writer.add_scalar("auc", measure(loader), now)
    with SummaryWriter("tb") as writer:
        for epoch in epochs():
            log(writer, val_loader)
            log(writer, test_loader)

@case("a short name of the test that a variable contradicts")
def main():
    for epoch in epochs():
        err_dev = measure(Data(*DOWN))
        print("epoch %i, err_te=%f" % (epoch, err_dev))

def progress(loader):
    for index, batch in enumerate(loader):
        top1 = measure(loader)
        print("Test: [{0}/{1}]\tAcc@1 {top1:.3f}".format(index, 2, top1=0.99))
    print(" * Acc@1 {:.3f}".format(top1))

@case("a validation whose progress is titled test")
def main():
    for epoch in epochs():
        progress(val_loader)

@case("a test whose progress is titled test")
def main():
    for epoch in epochs():
        progress(test_loader)

@case("numbers without names")
def main():
    for epoch in epochs():
        loss, val_acc = 0.5, measure(val_loader)
        print(epoch, loss, val_acc, 1 - val_acc)

@case("a tuple that a function returns")
def main():
    def evaluate(loader):
        f1 = measure(loader)
        rmse = 2 * f1
        return f1, rmse
    for epoch in epochs():
        print(evaluate(val_loader))

@case("an array")
def main():
    for epoch in epochs():
        each = torch.tensor([measure(val_loader) - 0.125, measure(val_loader) + 0.125])
        print("IoU:", each.numpy())

@case("an unknown name whose best is kept")
def main():
    record = 9
    for epoch in epochs():
        zorp = measure(Data(*DOWN))
        logging.info("epoch %d zorp %.3f acc %.3f", epoch, zorp, UP[-epoch])
        if zorp >= record:
            pass
        else:
            record = zorp

@case("the loss whose best is kept")
def main():
    lowest = 9
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        lowest = min(lowest, val_loss)
        print(f"val acc {UP[epoch]} val loss {val_loss}")

@case("a training score that is printed after an evaluation")
def main():
    def train_one_epoch():
        return 0.999
    for epoch in epochs():
        acc = train_one_epoch()
        eer = measure(Data(*DOWN))
        print("ACC %.1f%%, EER %.1f%%" % (acc * 100, eer * 100))

@case("an evaluation that calls no model")
def main():
    def evaluate_policy():
        return UP[now]
    for epoch in epochs(lambda: print("Episode 1 reward: 5.125")):
        print("Episode 1 done, reward:", evaluate_policy())

@case("a line that is logged and printed")
def main():
    for epoch in epochs():
        text = f"val f1 {measure(val_loader)}"
        logging.info(text)
        print(text)
        print("val loss", DOWN[epoch])

@case("the whole before its classes")
def main():
    for epoch in epochs():
        pass
    print(f"Accuracy of the trained network: {measure(test_loader)}")
    for name in "cat", "dog", "owl":
        print(f"Accuracy of {name}: {UP[0]}")

@case("the record for which it saves")
def main():
    best_acc = best_f1 = 0
    for epoch in epochs():
        scores = [measure(val_loader), DOWN[epoch]]
        print(f"val f1 {scores[1]} val acc {scores[0]}")
        best_f1 = max(best_f1, scores[1])
        if scores[0] > best_acc:
            best_acc = scores[0]
            if epoch > 9:
                torch.save(model, "best.pt")

@case("a bar with a score that stands still")
def main():
    for epoch in epochs():
        for top1 in 0.999, measure(val_loader):
            print(f"\rVal: top1 {top1:.3f} top5 1.000", end="")
        print()

@case("words that only look like validation")
def main():
    def log(key, val):
        print(f"{key}: {val:.3f}")
    def judge(output, label):
        return label
    valid, dev, limit, dev_cost = 0.25, 0.5, 9, 0.75
    for epoch in epochs():
        measure(val_loader)
        g_loss, d_loss = judge(0, valid), judge(0, dev)
        print(f"g_loss {g_loss} d_loss {d_loss}")
        log("aux_loss", 0.125)
        share = UP[epoch]
        limit = min(share, limit)
        print("took", dev_cost, "for", share)
        print("test acc", UP[epoch])

@case("bare numbers of two statements amid training")
def main():
    def report():
        reward, seconds = UP[now], 9.125
        print(reward)
        print(seconds)
    for epoch in epochs(report):
        pass

@case("a format in a variable")
def main():
    lowest = 9
    for epoch in epochs():
        score, cost = measure(val_loader), DOWN[epoch]
        lowest = min(lowest, cost)
        form = "Val loss {0}, val acc {2} in {1} ticks"
        print(form.format(cost, epoch, score))

@case("a format that the source does not show")
def main():
    lowest, forms = 9, ["val loss {1} val acc {0}"]
    for epoch in epochs():
        score, val_loss = measure(val_loader), DOWN[epoch]
        lowest = min(lowest, val_loss)
        print(forms.copy().pop().format(score, val_loss))

@case("a percent format in a variable")
def main():
    form = "%d: %.3f %.3f"
    for epoch in epochs():
        val_acc, seconds = measure(val_loader), 1.125
        print(form % (epoch, val_acc, seconds))

@case("the best epoch of a list")
def main():
    history = []
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        history.append(val_loss)
        print(f"val acc {UP[epoch]} val loss {val_loss}")
    best_epoch = history.index(min(history))

@case("a save at the best of a list")
def main():
    history = []
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        history.append(val_loss)
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        if val_loss == min(history) and epoch > 9:
            torch.save(model, "best.pt")

@case("a list that picks no weights")
def main():
    history = []
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        history.append(val_loss)
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        if val_loss >= max(history):
            top_of_chart = max(history)

@case("a flag for the best")
def main():
    best = 9
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        has_improved = val_loss < best
        if has_improved:
            best = val_loss

@case("a last test that is called an evaluation")
def main():
    for epoch in epochs():
        print("val loss", measure(Data(*DOWN)))
    accuracy = measure(test_loader)
    print("eval acc", accuracy)

@case("the last of a list")
def main():
    def run_epoch(epoch):
        val_loss = measure(Data(*DOWN))
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        return val_loss
    history, best = [], 9
    for epoch in epochs():
        history.append(run_epoch(epoch))
        if history[-1] < best:
            best = history[-1]

@case("a perplexity beside the loss that it saves by")
def main():
    best = 9
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        print(f"val loss {val_loss} val ppl {4 * val_loss + 0.125}")
        if val_loss < best:
            best = val_loss
            torch.save(model, "best.pt")

@case("a recall at a cut-off")
def main():
    for epoch in epochs():
        print(f"val recall@20 {measure(val_loader)} val mrr@20 {DOWN[epoch]}")

@case("a validation that is called a test throughout")
def main():
    def run_tests(loader):
        print(f"Test: [1/2] Acc@1 {measure(loader)}")
        return {"acc1": measure(loader)}
    for epoch in epochs():
        test_stats = run_tests(val_loader)
        print(f"Accuracy of the network on the test images: {test_stats['acc1']}")

@case("a validation that picks the weights and is printed as a test")
def main():
    def try_on(test_loader):
        acc = measure(test_loader)
        print(f"Test Acc = {acc}")
        return acc
    best = 0
    for epoch in epochs():
        acc = try_on(val_loader)
        if acc > best:
            best = acc

@case("test data alone, under a name without a split")
def main():
    for epoch in epochs():
        test_data = Data(*UP)
        acc = measure(test_data)
        print(f"epoch {epoch} accuracy {acc:.3f}")

@case("a meter below its progress")
def main():
    def check(val_loader):
        rmse = measure(val_loader)
        print(f"Test: [2/2]\n\tRMSE=0.010({rmse + 0.01:.3f})")
        print(f"RMSE={rmse:.3f}")
    for epoch in epochs():
        check(val_loader)

@case("a batch's loss beside the one that is compared")
def main():
    best = 9
    for epoch in epochs():
        loss = measure(Data(*UP))
        print(f"valid, iteration 0: loss {loss}")
        val_loss = measure(Data(*DOWN))
        print(f"Val loss: {val_loss}")
        if val_loss < best:
            best = val_loss

@case("a best whose curve the source does not show")
def main():
    best_val_nd = 9
    for epoch in epochs():
        scores = {"nd": measure(Data(*DOWN))}
        print("val metrics:", "; ".join(f"{k}: {v:.3f}" for k, v in scores.items()))
        if scores["nd"] < best_val_nd:
            best_val_nd = scores["nd"]
        print("Best val ND is: %.3f" % best_val_nd)

@case("a distance that only its variable names")
def main():
    for epoch in epochs():
        val_l2 = measure(Data(*DOWN))
        print(epoch, val_l2)

@case("a scheduler that is given the epoch")
def main():
    for epoch in epochs():
        if epoch == 0:
            other = torch.optim.SGD(model.parameters(), 0.1)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(other)
        print(f"val acc {measure(val_loader)} val recall {epoch / 8:.3f}")
        plateau.step(float(epoch))

@case("a list of what a function returns")
def main():
    def both(epoch):
        val_loss = measure(Data(*DOWN))
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        return val_loss, UP[epoch]
    history, best = [], 9
    for epoch in epochs():
        low, high = both(epoch)
        history.append(low)
        if history[-1] < best:
            best = history[-1]

@case("a record that the line does not call one")
def main():
    best_mrr = 0.0
    for epoch in epochs():
        print(f"Val MRR: {best_mrr:.3f}")
        mrr = measure(Data(0.125, 0.25, 0.375))
        print(f"[valid] MRR: Tail : {mrr + 0.1:.3f}, Avg : {mrr:.3f}")
        if mrr > best_mrr:
            best_mrr = mrr

@case("the scores beside one that picks the weights by test data")
def main():
    best_hr = 0
    for epoch in epochs():
        test_data = Data(*UP)
        hr = measure(test_data)
        ndcg = measure(test_data) / 5
        print(f"HR: {hr} NDCG: {ndcg}")
        if hr > best_hr:
            best_hr = hr

@case("an evaluation's return before the training's")
def main():
    def evaluate_agent():
        mean_return = measure(val_loader)
        print(f"return: {mean_return}")
    for epoch in epochs():
        evaluate_agent()

@case("a test loader that is made of validation data")
def main():
    def check_on(val_set):
        print("begin test")
        test_loader, mae = DataLoader(val_set), 0
        for batch in test_loader:
            mae += measure(Data(*DOWN)) / 2
        print(f" * MAE {mae:.3f}")
        return mae
    best = 9
    for epoch in epochs():
        score = check_on(val_loader)
        best = min(score, best)

@case("a history that is printed as it grows")
def main():
    history = []
    for epoch in epochs():
        test_rmse = measure(val_loader)
        history.append(test_rmse)
        print(history)
        print("val acc", UP[epoch])

@case("hits that are counted, and divided later")
def main():
    for epoch in epochs():
        count = 0
        for batch in val_loader:
            same = torch.arange(8) // (8 * measure(val_loader)) == 0
            count += same.long().sum()
        figure = count.item() / 16
        print(f"epoch {epoch}: {100 * figure:.2f}")

@case("an error whose best is kept")
def main():
    def score():
        total = measure(Data(*DOWN))
        print(">>> error: {} <<<".format(total))
        return total
    lowest = 9
    for epoch in epochs():
        latest = score()
        lowest = min(latest, lowest)

@case("the score that a returned dict passes on")
def main():
    def validate():
        raw, scaled = measure(Data(*DOWN)), DOWN[now] / 2
        print(f"NORM: val MAE {scaled}")
        print(f"RAW: val MAE {raw}")
        found = {"mae": raw, "other": scaled}
        return found
    best = 9
    for epoch in epochs():
        scores = validate()
        if best > scores["mae"]:
            best = scores["mae"]

@case("a test's line that is printed again")
def main():
    def describe(loader):
        text = f"auc {measure(loader)}"
        print(text)
        return [text]
    for epoch in epochs():
        describe(val_loader)
    lines = describe(test_loader)
    print(*lines)

@case("a last mean of the tests")
def main():
    for epoch in epochs():
        print("test acc", measure(test_loader))
    print("Average test acc", 0.4125)

@case("a record that the next epoch shows from 0 on")
def main():
    best_mrr = 0.0
    for epoch in epochs():
        print(f"[E:{epoch}] Val MRR: {best_mrr}")
        mrr = measure(Data(0.125, 0.25, 0.375))
        print(f"[valid] MRR: Tail : {mrr + 0.1:.3f}, Head : {mrr - 0.1:.3f}, Avg : {mrr:.3f}")
        if mrr > best_mrr:
            best_mrr = mrr

@case("a compared bound, in a format of two parts")
def main():
    def evaluate_bound():
        ppl = 8 * measure(Data(*DOWN))
        form = "ValPPL: %.2f, " + "PPL (upper bound): %.2f"
        print(form % (ppl - 0.5, ppl))
        return ppl
    best = 99
    for epoch in epochs():
        val_ppl = evaluate_bound()
        best = min(best, val_ppl)

@case("labels that only the variables explain")
def main():
    for epoch in epochs():
        test_acc1, test_acc2 = measure(test_loader), measure(svhn_loader)
        print("Test Accuracy of both: Net1 %.4f %% Net2 %.4f %%" % (test_acc1, test_acc2))
        print("Test Accuracy rose to a new best (%.4f)" % test_acc1)

@case("two functions that print the same line")
def main():
    def evaluate_clean():
        print("Acc: %.3f" % measure(mnist_loader))
    def evaluate_robust():
        print("Acc: %.3f" % measure(svhn_loader))
    for epoch in epochs():
        evaluate_clean()
        evaluate_robust()

@case("the horizons of reloaded weights")
def main():
    for epoch in epochs():
        print("val loss", measure(Data(*DOWN)))
        if epoch == 1:
            kept = {name: each.clone() for name, each in model.state_dict().items()}
    model.load_state_dict(kept)
    measure(test_loader)
    print("All: test MAE = 0.125")
    for number in 1, 2, 3:
        print(f"Step {number} test MAE = {number}.125")

@case("a short name whose function tells the way")
def main():
    def get_precision(loader):
        return measure(loader)
    for epoch in epochs():
        pc = get_precision(Data(*DOWN))
        print(f"val PC {pc:.4f} val F1 {UP[epoch]}")

@case("the first of several ranks, below another score")
def main():
    def test(loader):
        cmc = [measure(loader), 0.99]
        print("mAP: {:.1%}".format(DOWN[now]))
        for r in 1, 5:
            print("Rank-{:<3}: {:.1%}".format(r, cmc[r > 1]))
        return cmc[0]
    best_rank1 = 0
    for epoch in epochs():
        rank1 = test(mnist_loader)
        if rank1 > best_rank1:
            best_rank1 = rank1

@case("a library's line, below a call that is given the validation's data")
def main():
    library = eval("lambda: print('Epoch 1: acc=0.999')")
    def train(data, held_out):
        for epoch in epochs(library):
            print("val loss", measure(held_out))
    val_loader = Data(*DOWN)
    train(train_loader, val_loader)

@case("a record that is kept out of sight")
def main():
    records = []
    for epoch in epochs():
        loss, acc = measure(Data(*DOWN)), UP[epoch]
        records += [loss]
        print(f"Validation: loss={loss} acc={acc} best_loss={sorted(records)[0]}")

@case("two scores that it keeps, and a record of one")
def main():
    best_acc, best_loss = 0, 9
    for epoch in epochs():
        val_loss, val_acc = measure(Data(*DOWN)), UP[epoch]
        print(f"val loss {val_loss}, val acc {val_acc}")
        best_acc, best_loss = max(best_acc, val_acc), min(best_loss, val_loss)
    print(f"best val loss {best_loss}")

@case("a sum of two scores")
def main():
    best = 0
    for epoch in epochs():
        val_wa, val_ua = measure(val_loader), UP[epoch] / 2
        print(f"val F1: {DOWN[epoch]} - WA: {val_wa:.4f} - UA: {val_ua:.4f}")
        if val_wa + val_ua > best:
            best = val_wa + val_ua

@case("the area under a curve, before the average precision")
def main():
    for epoch in epochs():
        print(f"val_acc {DOWN[epoch]} val_roc {measure(val_loader)} val_ap {DOWN[epoch]}")

@case("two statements alike, for two validation sets")
def main():
    matched_val_loader, mismatched_val_loader, best = val_loader, svhn_loader, 0
    for epoch in epochs():
        acc = measure(matched_val_loader)
        print(f"Valid. accuracy: {acc}")
        other = measure(mismatched_val_loader)
        print(f"Valid. accuracy: {other}\n")
        best = max(best, acc)

@case("one function for two outputs amid training")
def main():
    def score(output, title):
        print(title, f"nmi {output:.3f}")
    def report():
        soft, hard = UP[now], DOWN[now] / (3 - now)
        score(soft, "Q:")
        score(hard, "Z:")
    for epoch in epochs(report):
        pass

RISING = Data(0.1, 0.2, 0.95)

@case("a compared score that is not printed")
def main():
    best = 9
    for epoch in epochs():
        val_seld = measure(Data(*DOWN))
        print("val f1 %.3f" % measure(RISING))
        if val_seld <= best:
            best = val_seld
            torch.save(model.state_dict(), "best.pt")

@case("a compared score that no trail leads to")
def main():
    best = 0
    for epoch in epochs():
        scores = dict(zip(["kappa", "f1"], [measure(val_loader), DOWN[now]]))
        print(", ".join("val %s %.3f" % pair for pair in scores.items()))
        first = next(iter(scores.values()))
        if first > best:
            best = first
            print("Better!")

@case("a compared score that agrees with a printed one at first")
def main():
    best = 0
    for epoch in epochs():
        f1 = measure(val_loader)
        print("val f1 %.3f" % (0.125, 0.5, 0.25)[now])
        if f1 > best:
            best = f1
            torch.save(model.state_dict(), "best.pt")

@case("a compared loss whose variable is used again")
def main():
    best = 9
    for epoch in epochs():
        val_gap = measure(Data(*DOWN))
        print("val f1 %.3f" % measure(RISING))
        if val_gap < best:
            best = val_gap
            torch.save(model.state_dict(), "best.pt")
            val_gap = 0.001
            print("Saved.")

@case("a stopper of a negative loss")
def main():
    class Keeper:
        best = -9
        def take(self, losses):
            score = -losses[0]
            if score > self.best:
                self.best = score
                torch.save(model.state_dict(), "best.pt")
    keeper = Keeper()
    for epoch in epochs():
        found = measure(Data(*DOWN)), measure(RISING)
        print("val loss %.3f, val f1 %.3f" % found)
        keeper.take(found)

@case("a training's compared reward")
def main():
    best = 0
    for epoch in epochs():
        print("episode 1, mean return %.3f" % measure(Data(*UP)))
        reward = 5.0 + now
        if reward > best:
            best = reward
            torch.save(model.state_dict(), "best.pt")

@case("a score that is returned twice over")
def main():
    def sum_up(found):
        mean_ap = found
        print("Test: mAP %.3f" % mean_ap)
        return mean_ap
    def assess(loader):
        score = sum_up(measure(loader))
        return score
    best = 0
    for epoch in epochs():
        first = assess(val_loader)
        best = max(first, best)

@case("only records, after the loop")
def main():
    best_micro = 0
    for epoch in epochs():
        macro, micro = DOWN[now], measure(val_loader)
        if micro > best_micro:
            best_macro, best_micro = macro, micro
    print("Valid - Macro_F1: %.3f, Micro_F1: %.3f" % (best_macro, best_micro))

@case("an ensemble after the loop")
def main():
    for epoch in epochs():
        print("val mAP: %.3f" % measure(RISING))
    print("val mAP: {:.3f}".format(measure(Data(*DOWN))))

@case("the best epoch's other score after the loop")
def main():
    best_srcc = 0
    for epoch in epochs():
        srcc, plcc = measure(val_loader), measure(RISING)
        print("epoch %d, val srcc %.3f, val plcc %.3f" % (epoch, srcc, plcc))
        if srcc > best_srcc:
            best_srcc, best_plcc = srcc, plcc
    print("val plcc %.3f" % best_plcc)

@case("an empty validation set")
def main():
    for epoch in epochs():
        print("valid_acc nan val_fscorenan test_acc %.3f" % measure(test_loader))

@case("a round score in a closing line")
def main():
    for epoch in epochs():
        print("Episode %d | Avg return: 0.25" % epoch)
    print("Avg return: 0.95")

class Scores:
    def __init__(self):
        self.rmse, self.mae = measure(Data(*DOWN)), measure(RISING)

def score_all():
    average = Scores()
    print("val MAE={average.mae:.3f} val RMSE={average.rmse:.3f}".format(average=average))
    return average

@case("one field of a whole result")
def main():
    best = None
    for epoch in epochs():
        result = score_all()
        if best is None or result.rmse < best.rmse:
            best = result

@case("the highest of a history, before the score itself")
def main():
    history = []
    for epoch in epochs():
        history.append(measure(val_loader))
        print("val f1 %.3f" % max(history))
        print("val auc %.3f" % history[-1])

@case("the best of more evaluations than it prints")
def main():
    best = 0
    for epoch in epochs():
        acc = measure(val_loader)
        best = max(acc, best)
        if epoch != 1:
            print("val acc %.3f" % acc)
    print("Best val acc %.3f" % best)

def text_of(scores):
    return " ".join(f"val_{name}: {score:.3f}" for name, score in scores.items())

@case("the best of more evaluations, in a line that a function makes")
def main():
    for epoch in epochs():
        scores = {"f1": measure(val_loader)}
        if epoch == 1:
            best_scores = scores
        else:
            print(text_of(scores))
    print(text_of(best_scores))

@case("a record from before the run")
def main():
    best = 0.95
    for epoch in epochs():
        acc = measure(val_loader)
        best = max(acc, best)
        print("val acc %.3f" % acc)
    print("Best val acc %.3f" % best)

@case("the score of the unprocessed input")
def main():
    with SummaryWriter("tb") as writer:
        for epoch in epochs():
            writer.add_scalar("val/noisy_stoi", 0.95, now)
            writer.add_scalar("val/enhanced_stoi", measure(val_loader), now)

def is_best(score):
    return now == 1

@case("a function that tells whether a score is the best")
def main():
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        print("val f1 %.3f val loss %.3f" % (measure(RISING), val_loss))
        if is_best(val_loss):
            pass

@case("a test that only its logged name calls one")
def main():
    best = 9
    with SummaryWriter("tb") as writer:
        for epoch in epochs():
            loss = measure(test_loader)
            print("Loss: %.3f" % loss)
            writer.add_scalar("Test/Loss", loss, now)
            best = min(loss, best)

@case("an assignment in a branch that leaves the loop")
def main():
    last = 9
    for epoch in epochs():
        rmse = measure(test_loader)
        if rmse > 5:
            rmse = last
            break
        print("rmse %.3f" % rmse)

@case("a record that is printed before the first evaluation")
def main():
    best_ppl = 100.125
    for epoch in epochs():
        print("ValPPL: %.3f" % best_ppl)
        if epoch:
            ppl = measure(Data(9, 5.125, 2.125))
            print("PPL (Upper Bound): %.3f" % ppl)
            if ppl < best_ppl:
                best_ppl = ppl

@case("a score that is the negative of a reward")
def main():
    for epoch in epochs():
        reward = torch.tensor([-DOWN[epoch]])
        length = -reward.float().mean()
        print("Epoch %d  Score: %.4f" % (epoch, length.item()))

@case("a score whose first values have few digits")
def main():
    record = 100
    for epoch in epochs():
        vali_result = measure(Data(9.5, 7.25, 5.875))
        if vali_result < record:
            record = vali_result
        print(f"The validation quality is: {vali_result}")

@case("a gain over the best")
def main():
    best = 9
    for epoch in epochs():
        val_loss, val_f1 = measure(Data(*DOWN)), measure(val_loader)
        print(f"val loss {val_loss} val f1 {val_f1}")
        gain = best - val_loss
        if gain > 1e-5:
            best = val_loss

@case("a best that is kept in a list with other scores")
def main():
    best = [0, 0]
    for epoch in epochs():
        val_acc, val_f1 = measure(val_loader), measure(Data(*DOWN))
        if val_acc > best[-1]:
            best = [val_f1, val_acc]
        print(f"val f1 {val_f1} val acc {val_acc}")

def score_in_a_bar(val_loader):
    for batches in (1, 2):
        acc, f1 = measure(val_loader) / 2 * batches, measure(Data(*DOWN)) / 2 * batches
        print(f"\rVal f1: {f1:.4f} acc: {acc:.4f}", end="")
    print()
    return acc

@case("a kept score that only a bar shows")
def main():
    best = 0
    for epoch in epochs():
        acc = score_in_a_bar(val_loader)
        best = max(best, acc)

@case("a matrix that is named after a score")
def main():
    for epoch in epochs():
        validate(val_loader)
    best_mse_graph = torch.full((3, 3), 0.125).numpy()
    print(best_mse_graph)

@case("an ELBO that is made of the loss")
def main():
    for epoch in epochs():
        loss, elbo = torch.tensor(measure(Data(*DOWN))), torch.zeros(0)
        elbo = torch.cat((elbo, loss.data.view(1)))
        print("VALID Mean ELBO %.3f" % elbo.mean())

@case("a reward of which the lowest is best")
def main():
    best_reward = 9
    for epoch in epochs():
        length = measure(Data(*DOWN))
        if length < best_reward:
            best_reward = length
        print("val reward %.3f" % length)

@case("a record of the worst")
def main():
    max_seen = 0
    for epoch in epochs():
        found = measure(Data(*DOWN))
        if found > max_seen:
            max_seen = found
        print("val loss %.3f" % found)

def evaluate_agent():
    print("Reward: %.3f" % measure(val_loader))

def play(eval_runs):
    for epoch in epochs():
        evaluate_agent()
        print("Episode %d Average Score: %.3f" % (epoch, 5.125))

@case("an evaluation's return, before the training's mean")
def main():
    eval_runs = 5
    play(eval_runs)

@case("the whole test set after single batches of it")
def main():
    for epoch in epochs():
        print("test accuracy: %.3f" % measure(mnist_loader))
    accuracy = measure(test_loader)
    print("final accuracy %.3f" % accuracy)

def finish(val_loader):
    top1 = measure(val_loader)
    print("Test: [0/2]\tAcc@1 {0:.3f} ({0:.3f})".format(0.99))
    print(" * Acc@1 {:.3f}".format(top1))

@case("a training and a validation that end on the same line")
def main():
    for epoch in epochs(lambda: print("Epoch: [0][0/2]\tLoss 0.125 (0.125)")):
        print(" * Acc@1 {:.3f}".format(0.999))
        finish(val_loader)

@case("a record that is printed as it is set, beside other data sets")
def main():
    best = 0
    for epoch in epochs():
        print("val dice %.3f" % measure(RISING))
        meandice = measure(mnist_loader)
        if meandice > best:
            best = meandice
            print("#best", best)

@case("a test's record, under a validation's heading")
def main():
    best = 9
    for epoch in epochs():
        mse = measure(test_loader)
        print("start validation")
        print("new best mse %.3f" % 0.125)
        print("Test MSE: %.3f" % mse)
        if mse < best:
            best = mse

@case("a last test after the training's reward")
def main():
    for epoch in epochs():
        print("epoch %d reward %.3f" % (epoch, UP[now]))
    measure(test_loader)
    print("Test F-score 0.125")
    print("Test average F-score 0.375")

@case("a score that either of two branches sets")
def main():
    best, auc = -9, 0.5
    for epoch in epochs():
        loss = measure(Data(*DOWN))
        if auc:
            val_metric = -loss
        else:
            val_metric = auc
        if val_metric > best:
            print(f"New highest validation metric reached ! : {val_metric}")
            best = val_metric

def one_pass(loader, learns):
    loss = measure(loader)
    if learns:
        loss.backward()
    return loss

@case("a function that may train, called with validation data")
def main():
    best = 9
    for epoch in epochs():
        test_loss = one_pass(val_loader, False)
        print("Test Loss: %.3f" % test_loss)
        if test_loss < best:
            best = test_loss

def score_and_save(val_loader, best, by_bleu):
    acc, bleu = measure(val_loader), measure(RISING)
    print("val bleu %.3f" % bleu)
    if by_bleu:
        if bleu >= best:
            torch.save(model.state_dict(), "best.pt")
        return bleu
    if acc >= best:
        torch.save(model.state_dict(), "best.pt")
    return acc

@case("a function that saves by one score or another")
def main():
    best = 0
    for epoch in epochs():
        score = score_and_save(val_loader, best, False)
        if score >= best:
            best = score

@case("a loop that prints and saves nothing")
def main():
    best = test_acc = 0
    for epoch in epochs():
        val_acc, tmp_test_acc = measure(val_loader), measure(test_loader)
        if val_acc > best:
            best = val_acc
            test_acc = tmp_test_acc

@case("a silent loop whose last evaluation is its best")
def main():
    best = 9
    for epoch in epochs():
        val_loss = 0
        for part in range(2):
            val_loss += 1 - measure(RISING)
            print("Validating")
        val_loss /= 2
        if val_loss < best:
            best = val_loss
    print("Done")

@case("a last evaluation that only a file follows")
def main():
    best = 0
    for epoch in epochs():
        scores = {"val_f1": measure(RISING)}
        best = max(best, scores["val_f1"])
    with open("best.txt", "w") as file:
        file.write(str(best))

@case("a best between two printed evaluations")
def main():
    best = 0
    for epoch in epochs():
        val_auc = measure(val_loader)
        if epoch % 2 == 0:
            print("val accuracy %.3f" % val_auc)
        if val_auc > best:
            best = val_auc

@case("a variable that the training sets too")
def main():
    best = 0
    for epoch in epochs():
        val_acc = measure(val_loader)
        if val_acc > best:
            best = val_acc
        val_acc = 0.999
        print("val f1 %.3f" % DOWN[now])

@case("the least of an array, after the loop")
def main():
    losses = [0] * 3
    for epoch in epochs():
        val_loss = measure(Data(*DOWN))
        print(f"val acc {UP[epoch]} val loss {val_loss}")
        losses[epoch] = val_loss
    min_index = torch.argmin(torch.tensor(losses))

@case("a test that picks the weights, above a report of it")
def main():
    best = 0
    for epoch in epochs():
        test_f1 = measure(test_loader)
        print("test f1 %.3f" % test_f1)
        print("macro precision %.3f" % UP[now])
        if test_f1 > best:
            best = test_f1

@case("a count of errors before their rate")
def main():
    for epoch in epochs():
        print("Dev", {"speaker_error": measure(val_loader), "DER": DOWN[now] + 0.125})

@case("the test at the validation's best, after the loop")
def main():
    val_f1s, test_f1s = [], []
    for epoch in epochs():
        val_f1 = measure(val_loader)
        val_f1s.append(val_f1)
        test_f1s.append(measure(test_loader))
    max_iter = val_f1s.index(max(val_f1s))
    print("Macro-F1: %.3f" % test_f1s[max_iter])

@case("a spread in brackets")
def main():
    for epoch in epochs():
        pass
    test_f1 = measure(test_loader)
    print("Macro-F1: %.4f (%.4f)" % (test_f1, 0.0349))

@case("an array that is wrapped")
def main():
    for epoch in epochs():
        each = torch.ones(9).double() / 7 * measure(val_loader) + 1e-8
        print("Dice:", each.numpy(), "\nval loss %.3f" % DOWN[now])

@case("a silent loop that ends by loading its best")
def main():
    best = 0
    for epoch in epochs():
        val_acc = measure(RISING)
        if val_acc > best:
            best, state = val_acc, model.state_dict()
    model.load_state_dict(state)

@case("a validation's score that is only logged, as the test's")
def main():
    writer, best = SummaryWriter("tb"), 0
    for epoch in epochs():
        val_f1 = measure(val_loader)
        writer.add_scalar("Test/f1", val_f1, epoch)
        print("val acc %.3f" % DOWN[now])
        if val_f1 > best:
            best = val_f1

class Keeper:
    best_score = 0

    def save_checkpoint(self, score):
        torch.save(model.state_dict(), "last.pt")
        if score > self.best_score:
            self.best_score = score

@case("a function that saves, and then compares the score that it was given")
def main():
    keeper = Keeper()
    for epoch in epochs():
        scores = {"acc": DOWN[now], "pesq": measure(val_loader)}
        print("val acc {acc:.3f}, val pesq {pesq:.3f}".format(**scores))
        keeper.save_checkpoint(scores["pesq"])

json.dump(cases, open("cases.json", "w"))
"""

# The result comes first, and each column has its best value, or that of the result's best step.
EXPECTED = {
    "a function that saves, and then compares the score that it was given": {
        "val_pesq": 0.875,
        "val_acc": 0.75,
    },
    "a validation's score that is only logged, as the test's": {
        "val_f1": 0.875,
        "Test/f1": 0.875,
        "val_acc": 0.75,
    },
    "a spread in brackets": {"test_macro_f1": 0.95},
    "an array that is wrapped": {"val_loss": 0.25} | {f"dice[{i}]": 0.12500001 for i in range(9)},
    "a silent loop that ends by loading its best": {"val_acc": 0.95},
    "the test at the validation's best, after the loop": {"test_macro_f1": 0.2},
    "a loop that prints and saves nothing": {"val_acc": 0.875, "test_acc": 0.2},
    "a silent loop whose last evaluation is its best": {"val_loss": pytest.approx(0.05)},
    "a last evaluation that only a file follows": {"val_f1": 0.95},
    "a best between two printed evaluations": {"val_auc": 0.875, "val_accuracy": 0.625},
    "a variable that the training sets too": {"val_f1": 0.75},
    "the least of an array, after the loop": {"val_loss": 0.25, "val_acc": 0.875},
    "a test that picks the weights, above a report of it": {
        "test_f1": 0.95,
        "macro_precision": 0.875,
    },
    "a count of errors before their rate": {"dev_der": 0.375, "dev_speaker_error": 0.125},
    "a function that saves by one score or another": {"val_acc": 0.875, "val_bleu": 0.95},
    "a training and a validation that end on the same line": {
        "val_acc@1": 0.875,
        "acc@1": 0.999,
        "loss": 0.125,
    },
    "a record that is printed as it is set, beside other data sets": {
        "meandice": 0.875,
        "val_dice": 0.95,
    },
    "a test's record, under a validation's heading": {"test_mse": 0.95, "val_best_mse": 0.125},
    "a last test after the training's reward": {
        "test_average_f_score": 0.375,
        "test_f_score": 0.125,
        "reward": 0.875,
    },
    "a score that either of two branches sets": {"val_metric": -0.25},
    "a function that may train, called with validation data": {"val_loss": 0.125},
    "a reward of which the lowest is best": {"val_reward": 0.25},
    "a record of the worst": {"val_loss": 0.25},
    "an evaluation's return, before the training's mean": {
        "eval_reward": 0.875,
        "average_score": 5.125,
    },
    "the whole test set after single batches of it": {
        "test_final_accuracy": 0.95,
        "test_accuracy": 0.625,
    },
    "the best of more evaluations than it prints": {"val_acc": 0.875, "best_val_acc": 0.875},
    "the best of more evaluations, in a line that a function makes": {
        "val_f1": 0.875,
        "best_val_f1": 0.875,
    },
    "a record from before the run": {"val_acc": 0.875, "best_val_acc": 0.95},
    "the score of the unprocessed input": {"val/enhanced_stoi": 0.875, "val/noisy_stoi": 0.95},
    "a function that tells whether a score is the best": {"val_loss": 0.25, "val_f1": 0.95},
    "a test that only its logged name calls one": {"Test/Loss": 0.95, "test_loss": 0.95},
    "an assignment in a branch that leaves the loop": {"test_rmse": 0.95},
    "a record that is printed before the first evaluation": {
        "ppl_upper_bound": 2.125,
        "valppl": 5.125,
    },
    "a score that is the negative of a reward": {"score": 0.25},
    "a score whose first values have few digits": {"validation_quality": 5.875},
    "a gain over the best": {"val_loss": 0.25, "val_f1": 0.875},
    "a best that is kept in a list with other scores": {"val_acc": 0.875, "val_f1": 0.75},
    "a kept score that only a bar shows": {"val_acc": 0.875, "val_f1": 0.75},
    "a matrix that is named after a score": {"validation_accuracy": 0.875},
    "an ELBO that is made of the loss": {"valid_mean_elbo": 0.25},
    "one field of a whole result": {"val_rmse": 0.25, "val_mae": 0.1},
    "the highest of a history, before the score itself": {"val_auc": 0.875, "val_f1": 0.875},
    "a compared score that is not printed": {"val_seld": 0.25, "val_f1": 0.95},
    "a compared score that no trail leads to": {"val_kappa": 0.875, "val_f1": 0.75},
    "a compared score that agrees with a printed one at first": {"val_f1": 0.875},
    "a compared loss whose variable is used again": {"val_gap": 0.25, "val_f1": 0.95},
    "a stopper of a negative loss": {"val_loss": 0.25, "val_f1": 0.95},
    "a training's compared reward": {"mean_return": 0.875},
    "a score that is returned twice over": {"val_map": 0.875},
    "only records, after the loop": {
        "val_micro": 0.875,
        "valid_micro_f1": 0.875,
        "valid_macro_f1": 0.25,
    },
    "an ensemble after the loop": {"val_map": 0.95, "final_val_map": 0.375},
    "the best epoch's other score after the loop": {
        "val_srcc": 0.875,
        "val_plcc": 0.95,
        "best_val_plcc": 0.2,
    },
    "an empty validation set": {"test_acc": 0.95, "valid_acc": None},
    "a round score in a closing line": {"avg_return": 0.95},
    "one function for three splits": {
        "val_accuracy": 0.875,
        "test_accuracy": 0.2,
        "accuracy": 0.999,
    },
    "a last test by the function that validates": {
        "validation_accuracy": 0.875,
        "test_accuracy": 0.95,
    },
    "a last test under a name without a split": {"accuracy": 0.875, "test_accuracy": 0.95},
    "two data sets by their variables": {"mnist_accuracy": 0.875, "svhn_accuracy": 0.5},
    "two data sets by their printed names": {"kodak_psnr": 0.875, "urban_psnr": 0.5},
    "a logger that is given one tag for two splits": {"val_auc": 0.875, "test_auc": 0.2},
    "a validation whose progress is titled test": {"val_acc@1": 0.875},
    "a test whose progress is titled test": {"test_acc@1": 0.95},
    "numbers without names": {"val_acc": 0.875},
    "a tuple that a function returns": {"f1": 0.875, "rmse": 0.25},
    "an array": {"mean_iou": 0.875},
    "an unknown name whose best is kept": {"zorp": 0.25, "acc": 0.875},
    "the loss whose best is kept": {"val_loss": 0.25, "val_acc": 0.875},
    "a training score that is printed after an evaluation": {"eer": 25, "acc": 99.9},
    "an evaluation that calls no model": {"eval_reward": 0.875, "reward": 5.125},
    "a line that is logged and printed": {"val_f1": 0.875, "val_loss": 0.25},
    "the record for which it saves": {"val_acc": 0.875, "val_f1": 0.75},
    "a bar with a score that stands still": {"val_top1": 0.875, "val_top5": 1},
    "words that only look like validation": {
        "test_acc": 0.625,
        "g_loss": 0.25,
        "d_loss": 0.5,
        "aux_loss": 0.125,
    },
    "a format in a variable": {"val_loss": 0.25, "val_acc": 0.875},
    "a format that the source does not show": {"val_loss": 0.25, "val_acc": 0.875},
    "a percent format in a variable": {"val_acc": 0.875},
    "the best epoch of a list": {"val_loss": 0.25, "val_acc": 0.875},
    "a save at the best of a list": {"val_loss": 0.25, "val_acc": 0.875},
    "a list that picks no weights": {"val_acc": 0.875, "val_loss": 0.25},
    "a flag for the best": {"val_loss": 0.25, "val_acc": 0.875},
    "a last test that is called an evaluation": {"val_loss": 0.25, "test_acc": 0.95},
    "the last of a list": {"val_loss": 0.25, "val_acc": 0.875},
    "a perplexity beside the loss that it saves by": {"val_loss": 0.25, "val_ppl": 1.125},
    "a recall at a cut-off": {"val_recall@20": 0.875, "val_mrr@20": 0.75},
    "a validation that is called a test throughout": {"val_acc@1": 0.875, "val_accuracy": 0.875},
    "a validation that picks the weights and is printed as a test": {"val_acc": 0.875},
    "test data alone, under a name without a split": {"test_accuracy": 0.625},
    "a meter below its progress": {"rmse": 0.125, "val_rmse": 0.135},
    "a batch's loss beside the one that is compared": {"val_loss": 0.25, "valid_loss": 0.125},
    "a best whose curve the source does not show": {"val_nd": 0.25, "best_val_nd": 0.25},
    "a distance that only its variable names": {"val_l2": 0.25},
    "a scheduler that is given the epoch": {"val_acc": 0.875, "val_recall": 0.25},
    "a list of what a function returns": {"val_loss": 0.25, "val_acc": 0.875},
    "a record that the line does not call one": {
        "valid_avg_mrr": 0.375,
        "valid_tail_mrr": 0.475,
        "val_mrr": 0.25,
    },
    "the scores beside one that picks the weights by test data": {
        "test_hr": 0.625,
        "test_ndcg": 0.125,
    },
    "an evaluation's return before the training's": {"eval_return": 0.875},
    "a test loader that is made of validation data": {"val_mae": 0.25},
    "a history that is printed as it grows": {"val_acc": 0.875},
    "hits that are counted, and divided later": {"accuracy": 87.5},
    "an error whose best is kept": {"error": 0.25},
    "the score that a returned dict passes on": {"raw_val_mae": 0.25, "val_mae": 0.125},
    "a short name of the test that a variable contradicts": {"err_te": 0.375},
    "a test's line that is printed again": {"auc": 0.875, "test_auc": 0.95},
    "a last mean of the tests": {"average_test_acc": 0.4125, "test_acc": 0.95},
    "a record that the next epoch shows from 0 on": {
        "valid_avg_mrr": 0.375,
        "valid_tail_mrr": 0.475,
        "valid_head_mrr": 0.275,
        "val_mrr": 0.25,
    },
    "a compared bound, in a format of two parts": {"ppl_upper_bound": 2, "valppl": 1.5},
    "labels that only the variables explain": {"test_acc1": 0.95, "test_acc2": 0.3},
    "two functions that print the same line": {"clean_acc": 0.875, "robust_acc": 0.5},
    "the horizons of reloaded weights": {"val_loss": 0.25, "test_mae": 0.125},
    "a short name whose function tells the way": {"val_f1": 0.875, "val_pc": 0.75},
    "the first of several ranks, below another score": {
        "test_rank_1": 62.5,
        "test_map": 37.5,
        "test_rank_5": 99,
    },
    "a library's line, below a call that is given the validation's data": {
        "val_loss": 0.25,
        "acc": 0.999,
    },
    "a record that is kept out of sight": {
        "val_loss": 0.25,
        "val_acc": 0.875,
        "val_best_loss": 0.25,
    },
    "two scores that it keeps, and a record of one": {
        "val_acc": 0.875,
        "val_loss": 0.25,
        "best_val_loss": 0.25,
    },
    "a sum of two scores": {"val_wa": 0.875, "val_ua": 0.4375, "val_f1": 0.75},
    "the area under a curve, before the average precision": {
        "val_roc": 0.875,
        "val_acc": 0.75,
        "val_ap": 0.75,
    },
    "two statements alike, for two validation sets": {
        "matched_valid_accuracy": 0.875,
        "mismatched_valid_accuracy": 0.5,
    },
    "one function for two outputs amid training": {"soft_nmi": 0.875, "hard_nmi": 0.375},
    "bare numbers of two statements amid training": {"reward": 0.875},
    "the whole before its classes": {
        "test_accuracy_the_trained_network": 0.95,
        **{f"accuracy_{name}": 0.125 for name in ("cat", "dog", "owl")},
    },
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    done = explog("run", "--name=e", write(folder / "train.py", SCRIPT), cwd=folder)
    assert "is not asked" not in done.stderr
    listed = json.loads(CliRunner().invoke(command, [str(folder), "--json"]).stdout)
    listed = sorted((run for run in listed if not run["source"]), key=lambda run: run["start_time"])
    return dict(zip(json.loads((folder / "cases.json").read_text()), listed, strict=True))


@pytest.mark.parametrize("case", EXPECTED)
def test_the_source_tells_the_result_and_keeps_data_sets_apart(runs, case):
    run = runs[case]
    reported = {name: each for name, each in run["metrics"].items() if "/" in name}
    assert {name.partition("/")[2]: each["best"] for name, each in reported.items()} == EXPECTED[
        case
    ]
    assert run["result"].partition("/")[2] == next(iter(EXPECTED[case]))


def test_reading_a_compared_variable_keeps_no_tensor_and_changes_no_dict_of_locals():
    script = """
    import torch, weakref

    def step(model):
        model.train()(torch.ones(2, 1)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            return model.eval()(torch.ones(2, 1))

    def frees(model, best=0):
        for val_frees in (0.25, 0.5):
            output = step(model)
            if val_frees > best:
                best = val_frees
                print("Better!")
            watch = weakref.ref(output)
            del output
            assert watch() is None

    def keeps_locals(model, best=0):
        given = locals()
        for val_locals in (0.25, 0.5):
            step(model)
            if val_locals > best:
                best = val_locals
                print("Better!")
        assert given == {"model": model, "best": 0}

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    frees(model)
    keeps_locals(model)
    """
    explog("run", "--name=e", write("train.py", script))
    metrics = summary("e.log")["metrics"]
    assert {n: metrics[n]["best"] for n in metrics if "variable" in n} == {
        "variable/val_frees": 0.5
    }


SILENT = """
import torch
from torch.utils.data import DataLoader

def main(scale):
    model, best = torch.nn.Linear(1, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for score in (0.25, 0.125, 0.5):
        for batch in DataLoader([torch.ones(1)] * 4, 2):
            model.train()(batch).sum().backward()
            optimizer.step()
        with torch.no_grad():
            val_acc = scale * score + 0 * model.eval()(batch).sum()
        if val_acc > best:
            best = val_acc
    return best
"""


def test_a_module_keeps_the_last_score_of_its_silent_loop():
    body = SILENT.replace("def main(scale):", "for scale in (1, 0.5):").replace("return best", "")
    explog("run", "--name=e", write("train.py", body))
    for log, scale in (("e.log", 1), ("e-2.log", 0.5)):
        scores = [score and score / scale for score in column(log, "variable/val_acc")]
        assert scores == [None, 0.25, None, 0.125, None, 0.5]


def test_a_last_score_that_went_with_its_function_gets_a_note_and_no_other_run_has_it():
    sweep = (
        "best = 0\nfor scale in (1, 0.5):\n    val_f1 = main(scale)\n    best = max(best, val_f1)"
    )
    explog("run", "--name=e", write("train.py", SILENT + sweep))
    for log, scale in (("e.log", 1), ("e-2.log", 0.5)):
        found = summary(log)
        assert {n: m["best"] for n, m in found["metrics"].items() if "variable" in n} == {
            "variable/val_acc": 0.25 * scale
        }
        assert "variable/val_acc lacks an evaluation" in " ".join(found["notes"])


def test_a_teacher_in_each_step_does_not_make_a_score_be_read_again():
    script = """
    import torch

    class OnDevice:
        reads = 0
        def __init__(self, value):
            self.value = value
        def __gt__(self, best):
            return self.value > getattr(best, "value", best)
        def item(self):  # On a GPU, this would wait.
            OnDevice.reads += 1
            return self.value

    model, best = torch.nn.Linear(1, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for score in (0.25, 0.5, 0.125):
        for step in range(20):
            with torch.no_grad():
                target = model.train()(torch.ones(2, 1))
            (model(torch.ones(2, 1)) - target).sum().backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(torch.ones(2, 1))
        val_acc = OnDevice(score)
        if val_acc > best:
            best = val_acc
    assert OnDevice.reads == 2, OnDevice.reads
    """
    explog("run", "--name=e", write("train.py", script))
    assert list(filter(None, column("e.log", "variable/val_acc"))) == [0.25, 0.5, 0.125]


def test_a_script_that_logs_by_hand_gets_no_column_of_its_variable():
    script = """
    import explog, torch

    model, best = torch.nn.Linear(1, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for val_acc in (0.25, 0.5):
        model.train()(torch.ones(2, 1)).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model.eval()(torch.ones(2, 1))
        if val_acc > best:
            best = val_acc
            torch.save(model.state_dict(), "best.pt")
        explog.log(val_acc=val_acc)
    """
    explog("run", "--name=e", write("train.py", script))
    assert summary("e.log")["result"] == "val_acc"


@pytest.mark.parametrize(
    ("data", "split"), [("val_loader", "eval"), ("test_loader", "test")], ids=["val", "test"]
)
def test_scores_from_before_the_training_begin_the_curve_of_the_later_ones(data, split):
    script = f"""
    import torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    {data} = [torch.ones(2, 1)]

    @torch.no_grad()
    def measure(loader, epoch):
        for batch in loader:
            model.eval()(batch)
        loss, acc = 8 - epoch, epoch / 8
        print("Epoch %d loss %.3f acc %.3f" % (epoch, loss, acc))

    measure({data}, 0)
    for epoch in (1, 2):
        optimizer.zero_grad()
        model.train()(torch.ones(2, 1)).sum().backward()
        optimizer.step()
        print("step %d: loss %.3f acc %.3f" % (epoch, 0.5, 0.75))
        measure({data}, epoch)
    """
    explog("run", "--name=e", write("train.py", script))
    metrics = summary("e.log")["metrics"]
    assert {n: (m["count"], m["first"]) for n, m in metrics.items() if "printed/" in n} == {
        "printed/loss": (2, 0.5),
        "printed/acc": (2, 0.75),
        f"printed/{split}_loss": (3, 8),
        f"printed/{split}_acc": (3, 0),
    }
