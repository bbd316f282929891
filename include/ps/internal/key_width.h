/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Finds the files of one program that disagree about USE_KEY32. The linker would merge their
 * templates, and read one's keys as the other's. Nothing here may depend on that macro.
 */
#pragma once

#include <atomic>

#include "support.h"

namespace kvlane_ps
{

class KeyWidths
{
public:
	/* For static initializers, which run one at a time. */
	static bool Note(size_t key_bytes, const char *file)
	{
		std::atomic<const std::string *> &first = FirstFile(key_bytes == 4);

		if (!first)
			first = new std::string(file); /* its library may be unloaded */
		return true;
	}

	static void Check()
	{
		const std::string *narrow = FirstFile(true), *wide = FirstFile(false);

		if (narrow && wide)
			Throw(*narrow, " has 32-bit keys, but ", *wide,
			      " has 64-bit keys: build all of a program's files and libraries with "
			      "-DUSE_KEY32=1, or none");
	}

private:
	__attribute__((visibility("default"))) static std::atomic<const std::string *> &
	FirstFile(bool narrow)
	{
		static std::atomic<const std::string *> files[2];

		return files[narrow];
	}
};

} // namespace kvlane_ps
