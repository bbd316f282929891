/* A classifier with one hidden layer of ReLUs and a softmax. It knows nothing of kvlane. */
#pragma once

#include "idx.h"

enum { BATCH = 64, HIDDEN = 256 };

/* A matrix of weights has a row for each of its outputs. */
enum { HIDDEN_WEIGHT, HIDDEN_BIAS, OUTPUT_WEIGHT, OUTPUT_BIAS, TENSORS };

struct tensor {
	const char *name;
	size_t count;
	float *value, *gradient; /* the caller provides these */
};

struct perceptron {
	struct tensor tensors[TENSORS];
	int pixels;
	float *inputs; /* [BATCH][pixels] */
	float hidden[BATCH][HIDDEN], hidden_error[BATCH][HIDDEN];
	float scores[BATCH][CLASSES];
};

struct perceptron *perceptron_new(size_t pixels);
void perceptron_free(struct perceptron *net);

/* The same starting values on every call. */
void perceptron_initialize(struct perceptron *net);

/* Returns the mean loss on the chosen images, and leaves its gradient in the tensors. */
float perceptron_gradient(struct perceptron *net, const struct dataset *data,
			  const size_t chosen[BATCH]);

/* The fraction of the images that it gets right. */
double perceptron_accuracy(struct perceptron *net, const struct dataset *data);
