#include <numd.h>
#include <stdio.h>
int main(void)
{
    numd_client *client;
    numd_tensor a = {NUMD_F64, 2, {2, 2}, (double[]){4, 2, 2, 3}}, factor;
    const int failed = numd_open(NULL, NULL, NULL, &client) || numd_cholesky(client, &a, &factor);
    failed ? puts(numd_error_message()) : printf("%g\n", ((double *)factor.data)[3]);
    return failed;
}
