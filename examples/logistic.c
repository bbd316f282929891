/*
 * Sparse logistic regression, as in predicting clicks. A sample has one value in each of a few
 * fields, and the hash of a field and value is the id of its weight in a table. Nobody needs a list
 * of the features: the servers keep a weight and AdaGrad's state for those that turn up.
 */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>

#include "common.h"

enum { FIELDS = 8, BATCH = 256, FEATURES = BATCH * FIELDS };
enum { STEPS = 400, REPORT_EVERY = 100, TEST_BATCHES = 32 };

struct batch {
	uint64_t ids[FEATURES]; /* sample by sample; common ones are there many times */
	float weights[FEATURES];
	bool clicked[BATCH];
	float predicted[BATCH]; /* the probability of a click */
};

static float sigmoid(float x)
{
	return 1 / (1 + expf(-x));
}

/* Made-up data: clicks follow true weights that the model has to find. */
static void draw_samples(struct batch *batch, uint64_t *seed)
{
	for (int sample = 0; sample < BATCH; sample++) {
		float true_score = 0;

		for (uint64_t field = 0; field < FIELDS; field++) {
			/* A few values are common, and there is no end of rare ones. */
			uint64_t value = (uint64_t)(10 / (1 - random_fraction(seed)));
			uint64_t feature = field << 32 | value;

			batch->ids[sample * FIELDS + field] = random_bits(&feature);
			true_score += 6 * random_fraction(&feature) - 3;
		}
		batch->clicked[sample] = random_fraction(seed) < sigmoid(true_score);
	}
}

static void predict(kvl_key *table, struct batch *batch)
{
	check(kvl_pull_rows(table, batch->ids, FEATURES, batch->weights, sizeof(batch->weights),
			    NULL));
	for (int sample = 0; sample < BATCH; sample++) {
		float score = 0;

		for (int field = 0; field < FIELDS; field++)
			score += batch->weights[sample * FIELDS + field];
		batch->predicted[sample] = sigmoid(score);
	}
}

/* The servers sum the gradients of an id that is repeated, here or by another worker. */
static void learn(kvl_key *table, const struct batch *batch)
{
	float gradients[FEATURES];

	for (int sample = 0; sample < BATCH; sample++) {
		float error = batch->predicted[sample] - (float)batch->clicked[sample];

		for (int field = 0; field < FIELDS; field++)
			gradients[sample * FIELDS + field] = error;
	}
	check(kvl_push_rows(table, batch->ids, FEATURES, gradients, sizeof(gradients), NULL));
}

static void report(kvl_key *table, int step)
{
	uint64_t seed = 0; /* no worker trains on these samples */
	double loss = 0, correct = 0, samples = TEST_BATCHES * BATCH;
	struct batch batch;

	for (int i = 0; i < TEST_BATCHES; i++) {
		draw_samples(&batch, &seed);
		predict(table, &batch);
		for (int sample = 0; sample < BATCH; sample++) {
			float click = batch.predicted[sample];

			loss -= logf(batch.clicked[sample] ? click : 1 - click);
			correct += (click > 0.5f) == batch.clicked[sample];
		}
	}
	printf("step %d loss %.4f accuracy %.4f\n", step, loss / samples, correct / samples);
}

int main(void)
{
	kvl_node *node;
	kvl_key *table;
	struct batch batch;

	check(kvl_open(&node, NULL));
	check(kvl_declare(node, KVL_KEY(.name = "weights", .flags = KVL_KEY_TABLE, .count = 1),
			  &table));
	check(kvl_set_updater(table, KVL_UPDATER(.kind = KVL_UPDATE_ADAGRAD, .learning_rate = 0.5),
			      NULL));

	int rank = kvl_rank(node);
	uint64_t seed = rank + 1;

	if (rank == 0)
		report(table, 0);
	for (int step = 1; step <= STEPS; step++) {
		draw_samples(&batch, &seed);
		predict(table, &batch);
		learn(table, &batch);
		if (rank == 0 && step % REPORT_EVERY == 0)
			report(table, step);
	}
	check(kvl_close(node));
	return 0;
}
