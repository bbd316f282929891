/* The subcommands of kvlane. argv[0] is the subcommand's name; each returns the exit status. */
#pragma once

int command_doctor(int argc, char **argv);
int command_export(int argc, char **argv);
int command_run(int argc, char **argv);
int command_serve(int argc, char **argv); /* scheduler and server */
int command_status(int argc, char **argv);
int command_store(int argc, char **argv);
