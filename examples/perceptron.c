#include "perceptron.h"

#include <cblas.h>
#include <math.h>
#include <string.h>

#include "common.h"

struct perceptron *perceptron_new(size_t pixels)
{
	struct perceptron *net = allocate(1, sizeof(*net));
	struct tensor *tensors = net->tensors;

	/* The other cores are for other workers, and more threads could change a product's bits. */
	openblas_set_num_threads(1);
	tensors[HIDDEN_WEIGHT] = (struct tensor){"hidden.weight", .count = HIDDEN * pixels};
	tensors[HIDDEN_BIAS] = (struct tensor){"hidden.bias", .count = HIDDEN};
	tensors[OUTPUT_WEIGHT] = (struct tensor){"output.weight", .count = CLASSES * HIDDEN};
	tensors[OUTPUT_BIAS] = (struct tensor){"output.bias", .count = CLASSES};
	net->pixels = (int)pixels;
	net->inputs = allocate(BATCH * pixels, sizeof(float));
	return net;
}

void perceptron_free(struct perceptron *net)
{
	free(net->inputs);
	free(net);
}

/* He's uniform initialization, which keeps the scale of a signal through a ReLU. */
static void initialize_layer(struct tensor *weight, struct tensor *bias, uint64_t *seed)
{
	float range = sqrtf(6.0f * (float)bias->count / (float)weight->count);

	for (size_t i = 0; i < weight->count; i++)
		weight->value[i] = range * (2 * random_fraction(seed) - 1);
	memset(bias->value, 0, bias->count * sizeof(float));
}

void perceptron_initialize(struct perceptron *net)
{
	uint64_t seed = 1998;

	initialize_layer(&net->tensors[HIDDEN_WEIGHT], &net->tensors[HIDDEN_BIAS], &seed);
	initialize_layer(&net->tensors[OUTPUT_WEIGHT], &net->tensors[OUTPUT_BIAS], &seed);
}

static void forward_layer(const struct tensor *weight, const struct tensor *bias,
			  const float *input, float *output)
{
	int outputs = (int)bias->count, inputs = (int)(weight->count / bias->count);

	for (int row = 0; row < BATCH; row++)
		memcpy(output + row * outputs, bias->value, outputs * sizeof(float));
	cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, BATCH, outputs, inputs, 1, input,
		    inputs, weight->value, inputs, 1, output, outputs);
}

/* `error` is the gradient of the loss by the layer's output. */
static void backward_layer(struct tensor *weight, struct tensor *bias, const float *input,
			   const float *error)
{
	int outputs = (int)bias->count, inputs = (int)(weight->count / bias->count);

	cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, outputs, inputs, BATCH, 1, error,
		    outputs, input, inputs, 0, weight->gradient, inputs);
	memset(bias->gradient, 0, outputs * sizeof(float));
	for (int row = 0; row < BATCH; row++)
		for (int i = 0; i < outputs; i++)
			bias->gradient[i] += error[row * outputs + i];
}

/* Inputs with a mean of zero bear a higher learning rate, above all with stale gradients. */
static void center_image(const uint8_t *image, size_t pixels, float *inputs)
{
	size_t total = 0;

	for (size_t i = 0; i < pixels; i++)
		total += image[i];

	float mean = (float)total / (float)pixels;

	for (size_t i = 0; i < pixels; i++)
		inputs[i] = ((float)image[i] - mean) * (1.0f / 255);
}

static void forward(struct perceptron *net, const struct dataset *data, const size_t chosen[BATCH])
{
	struct tensor *tensors = net->tensors;

	for (size_t row = 0; row < BATCH; row++)
		center_image(data->images + chosen[row] * data->pixels, data->pixels,
			     net->inputs + row * data->pixels);
	forward_layer(&tensors[HIDDEN_WEIGHT], &tensors[HIDDEN_BIAS], net->inputs,
		      (float *)net->hidden);
	for (int row = 0; row < BATCH; row++)
		for (int i = 0; i < HIDDEN; i++)
			net->hidden[row][i] = net->hidden[row][i] > 0 ? net->hidden[row][i] : 0;
	forward_layer(&tensors[OUTPUT_WEIGHT], &tensors[OUTPUT_BIAS], (float *)net->hidden,
		      (float *)net->scores);
}

static int best_class(const float scores[CLASSES])
{
	int best = 0;

	for (int i = 1; i < CLASSES; i++)
		if (scores[i] > scores[best])
			best = i;
	return best;
}

/* Returns one image's share of the batch's cross-entropy, and gives its gradient by the scores. */
static float softmax_loss(const float scores[CLASSES], int label, float error[CLASSES])
{
	float highest = scores[best_class(scores)], total = 0;

	for (int i = 0; i < CLASSES; i++)
		total += expf(scores[i] - highest);
	for (int i = 0; i < CLASSES; i++)
		error[i] = (expf(scores[i] - highest) / total - (float)(i == label)) / BATCH;
	return (logf(total) + highest - scores[label]) / BATCH;
}

float perceptron_gradient(struct perceptron *net, const struct dataset *data,
			  const size_t chosen[BATCH])
{
	struct tensor *tensors = net->tensors;
	float loss = 0, error[BATCH][CLASSES];

	forward(net, data, chosen);
	for (int row = 0; row < BATCH; row++)
		loss += softmax_loss(net->scores[row], data->labels[chosen[row]], error[row]);
	backward_layer(&tensors[OUTPUT_WEIGHT], &tensors[OUTPUT_BIAS], (float *)net->hidden,
		       (float *)error);
	cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, BATCH, HIDDEN, CLASSES, 1,
		    (float *)error, CLASSES, tensors[OUTPUT_WEIGHT].value, HIDDEN, 0,
		    (float *)net->hidden_error, HIDDEN);
	for (int row = 0; row < BATCH; row++)
		for (int i = 0; i < HIDDEN; i++)
			if (net->hidden[row][i] == 0)
				net->hidden_error[row][i] = 0;
	backward_layer(&tensors[HIDDEN_WEIGHT], &tensors[HIDDEN_BIAS], net->inputs,
		       (float *)net->hidden_error);
	return loss;
}

double perceptron_accuracy(struct perceptron *net, const struct dataset *data)
{
	size_t correct = 0, chosen[BATCH];

	for (size_t first = 0; first < data->count; first += BATCH) {
		for (size_t row = 0; row < BATCH; row++)
			chosen[row] = (first + row) % data->count;
		forward(net, data, chosen);
		for (size_t row = 0; row < BATCH && first + row < data->count; row++)
			correct += best_class(net->scores[row]) == data->labels[first + row];
	}
	return (double)correct / (double)data->count;
}
