/* Trains a perceptron on MNIST. Workers compute gradients, and the servers run the optimizer. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

#include "common.h"
#include "perceptron.h"
#include "safetensors.h"

enum { MAX_EPOCHS = 1000000, STALENESS = 4, REPORTS_PER_EPOCH = 4 };

static const char usage[] =
	"Usage: mnist [--data DIR] [--epochs N] [--async] [--save DIR] [--resume DIR]\n"
	"       mnist [--data DIR] --predict FILE\n"
	"Trains a perceptron, alone or under `kvlane run`, and prints its test accuracy.\n"
	"\n"
	"  --data DIR      four IDX files (default: /usr/share/datasets/fashion-mnist)\n"
	"  --epochs N      in all, counting those before a resume (default: 5)\n"
	"  --async         apply each gradient as it comes\n"
	"  --save DIR      save a checkpoint after each epoch\n"
	"  --resume DIR    go on from the newest checkpoint there, if there is one\n"
	"  --predict FILE  only test a model that `kvlane export` wrote\n";

struct settings {
	const char *data, *save, *resume, *predict;
	uint64_t epochs;
	bool async;
};

struct trainer {
	kvl_node *node;
	struct perceptron *net;
	kvl_key *keys[TENSORS], *step_key;
	int64_t global_step;
};

static void declare_keys(struct trainer *trainer, bool async)
{
	struct kvl_key_spec spec =
		*KVL_KEY(.mode = async ? KVL_MODE_ASYNC : KVL_MODE_SYNC, .reduce = KVL_REDUCE_MEAN);

	/* Every worker adds 1 for each batch, so the mean counts rounds, or async pushes. */
	check(kvl_declare(trainer->node,
			  KVL_KEY(.name = "global_step", .count = 1, .dtype = KVL_I64,
				  .mode = spec.mode, .reduce = spec.reduce,
				  .update = KVL_UPDATE_ADD),
			  &trainer->step_key));

	/* Without a bound, a worker that stalls would come back with a gradient of old weights. */
	spec.staleness = async ? STALENESS : 0;
	for (int i = 0; i < TENSORS; i++) {
		struct tensor *tensor = &trainer->net->tensors[i];
		void *memory;

		spec.name = tensor->name;
		spec.count = tensor->count;
		check(kvl_declare(trainer->node, &spec, &trainer->keys[i]));
		check(kvl_alloc(trainer->node, 2 * tensor->count * sizeof(float), &memory));
		tensor->value = memory;
		tensor->gradient = tensor->value + tensor->count;
	}
}

/* Every worker offers the starting values. The first offer wins, and none after a restore. */
static void initialize_keys(struct trainer *trainer)
{
	const struct tensor *tensors = trainer->net->tensors;

	perceptron_initialize(trainer->net);
	for (int i = 0; i < TENSORS; i++)
		check(kvl_set_once(trainer->keys[i], tensors[i].value,
				   tensors[i].count * sizeof(float), NULL));
}

/* Between the barriers nobody pushes, so all get the same model even from async keys. */
static void pull_weights_together(struct trainer *trainer)
{
	const struct tensor *tensors = trainer->net->tensors;

	check(kvl_barrier(trainer->node));
	for (int i = 0; i < TENSORS; i++)
		check(kvl_pull(trainer->keys[i], tensors[i].value, tensors[i].count * sizeof(float),
			       NULL));
	check(kvl_barrier(trainer->node));
}

/* The rate depends on the epoch but not on --epochs, so a run can be extended. */
static void set_optimizer(struct trainer *trainer, uint64_t epoch, bool async)
{
	/* Async workers each take a step where sync workers take one together. */
	double rate = 0.15 / (1 + (double)epoch / 2) / (async ? kvl_num_workers(trainer->node) : 1);

	for (int i = 0; i < TENSORS; i++)
		check(kvl_set_updater(trainer->keys[i],
				      KVL_UPDATER(.learning_rate = rate, .momentum = 0.9), NULL));
}

/* One request sends all the gradients, and brings back the new weights and the global step. */
static void exchange(struct trainer *trainer)
{
	const int64_t one = 1;
	struct kvl_op ops[TENSORS + 1];

	for (int i = 0; i < TENSORS; i++) {
		const struct tensor *tensor = &trainer->net->tensors[i];

		ops[i] = KVL_OP(.kind = KVL_OP_PUSHPULL, .key = trainer->keys[i],
				.src = tensor->gradient, .dst = tensor->value,
				.bytes = tensor->count * sizeof(float));
	}
	ops[TENSORS] = KVL_OP(.kind = KVL_OP_PUSHPULL, .key = trainer->step_key, .src = &one,
			      .dst = &trainer->global_step, .bytes = sizeof(one));
	check(kvl_submit(trainer->node, ops, TENSORS + 1, NULL));
}

static size_t *shuffled_indexes(size_t count, uint64_t seed)
{
	size_t *order = allocate(count, sizeof(*order));

	for (size_t i = 0; i < count; i++) {
		size_t other = random_bits(&seed) % (i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

/* The workers take turns at the batches of one order, which wraps so that all take as many. */
static void train_epoch(struct trainer *trainer, const struct dataset *data, uint64_t epoch)
{
	size_t rank = kvl_rank(trainer->node), workers = kvl_num_workers(trainer->node);
	size_t steps = (data->count - 1) / (workers * BATCH) + 1;
	size_t report_every = (steps - 1) / REPORTS_PER_EPOCH + 1;
	size_t *order = shuffled_indexes(data->count, epoch), chosen[BATCH];
	double total_loss = 0;

	for (size_t step = 1; step <= steps; step++) {
		size_t first = ((step - 1) * workers + rank) * BATCH;

		for (size_t i = 0; i < BATCH; i++)
			chosen[i] = order[(first + i) % data->count];
		total_loss += perceptron_gradient(trainer->net, data, chosen);
		exchange(trainer);
		if (rank == 0 && (step % report_every == 0 || step == steps))
			fprintf(stderr,
				"epoch %" PRIu64 " %3zu%%  global step %" PRId64 "  loss %.4f\n",
				epoch + 1, 100 * step / steps, trainer->global_step,
				total_loss / (double)step);
	}
	free(order);
}

static void print_accuracy(struct perceptron *net, const struct dataset *test)
{
	printf("accuracy %.4f\n", perceptron_accuracy(net, test));
	if (fflush(stdout))
		err(1, "can't write the accuracy");
}

/* Returns how many epochs are done: all that a checkpoint needs beside the keys. */
static uint64_t resume(kvl_node *node, const char *folder)
{
	uint64_t epoch = 0;
	size_t blob_bytes = sizeof(epoch);
	int status = kvl_restore(node, folder, &epoch, &blob_bytes);

	/* So one command line serves the first attempt of `kvlane run --restarts`, and the rest. */
	if (status == -ENOENT) {
		if (kvl_rank(node) == 0)
			warnx("%s has no checkpoint; starting afresh", folder);
		return 0;
	}
	check(status);
	if (blob_bytes != sizeof(epoch))
		errx(1, "%s: another program saved this checkpoint", folder);
	return epoch;
}

static void train(const struct settings *settings, struct perceptron *net,
		  const struct dataset *test)
{
	struct dataset data = dataset_read(settings->data, "train", test->pixels);
	struct trainer trainer = {.net = net};

	check(kvl_open(&trainer.node, NULL));
	declare_keys(&trainer, settings->async);
	uint64_t epoch = settings->resume ? resume(trainer.node, settings->resume) : 0;
	if (epoch >= settings->epochs && kvl_rank(trainer.node) == 0)
		warnx("%s is already at epoch %" PRIu64 "; --epochs is the total", settings->resume,
		      epoch);
	initialize_keys(&trainer);
	pull_weights_together(&trainer);

	while (epoch < settings->epochs) {
		set_optimizer(&trainer, epoch, settings->async);
		train_epoch(&trainer, &data, epoch);
		epoch++;
		pull_weights_together(&trainer);
		if (settings->save)
			check(kvl_save(trainer.node, settings->save, &epoch, sizeof(epoch)));
		if (kvl_rank(trainer.node) == 0)
			print_accuracy(net, test);
	}
	check(kvl_close(trainer.node));
	dataset_free(&data);
}

static void predict(const char *path, struct perceptron *net, const struct dataset *test)
{
	for (int i = 0; i < TENSORS; i++) {
		struct tensor *tensor = &net->tensors[i];

		tensor->value = allocate(tensor->count, sizeof(float));
		safetensors_read(path, tensor->name, tensor->value, tensor->count);
	}
	print_accuracy(net, test);
	for (int i = 0; i < TENSORS; i++)
		free(net->tensors[i].value);
}

static uint64_t parse_epochs(const char *text)
{
	char *end;
	long epochs = strtol(text, &end, 10);

	if (*end || epochs < 1 || epochs > MAX_EPOCHS)
		errx(2, "--epochs is '%s'; it must be from 1 to %d", text, MAX_EPOCHS);
	return epochs;
}

static struct settings read_settings(int argc, char **argv)
{
	static const struct option flags[] = {
		{"data", required_argument, NULL, 'd'},   {"epochs", required_argument, NULL, 'e'},
		{"async", no_argument, NULL, 'a'},        {"save", required_argument, NULL, 's'},
		{"resume", required_argument, NULL, 'r'}, {"predict", required_argument, NULL, 'p'},
		{"help", no_argument, NULL, 'h'},         {0},
	};
	struct settings settings = {.data = "/usr/share/datasets/fashion-mnist", .epochs = 5};

	for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
		if (flag == 'd') {
			settings.data = optarg;
		} else if (flag == 'e') {
			settings.epochs = parse_epochs(optarg);
		} else if (flag == 'a') {
			settings.async = true;
		} else if (flag == 's') {
			settings.save = optarg;
		} else if (flag == 'r') {
			settings.resume = optarg;
		} else if (flag == 'p') {
			settings.predict = optarg;
		} else {
			fputs(usage, flag == 'h' ? stdout : stderr);
			exit(flag == 'h' ? 0 : 2);
		}
	}
	if (optind < argc)
		errx(2, "unexpected argument '%s'", argv[optind]);
	if (settings.predict && (settings.async || settings.save || settings.resume))
		errx(2, "--predict doesn't train, so it takes no --async, --save or --resume");
	return settings;
}

int main(int argc, char **argv)
{
	struct settings settings = read_settings(argc, argv);
	struct dataset test = dataset_read(settings.data, "t10k", 0);
	struct perceptron *net = perceptron_new(test.pixels);

	if (settings.predict)
		predict(settings.predict, net, &test);
	else
		train(&settings, net, &test);
	perceptron_free(net);
	dataset_free(&test);
	return 0;
}
