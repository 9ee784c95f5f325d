// The native methods of Split.java and Yields.java.
#include <jni.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

JNIEXPORT void JNICALL Java_Split_through(JNIEnv *env, jclass split, jlong milliseconds) {
  (*env)->CallStaticVoidMethod(env, split, (*env)->GetStaticMethodID(env, split, "work", "(J)V"), milliseconds);
  (*env)->ExceptionDescribe(env);
}

JNIEXPORT jlong JNICALL Java_Split_time(JNIEnv *env, jclass split) {
  (void)env;
  (void)split;
  struct timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

JNIEXPORT void JNICALL Java_Yields_doze(JNIEnv *env, jclass yields) {
  (void)env;
  (void)yields;
  puts("asleep");
  (void)fflush(stdout);
  pause();
}
