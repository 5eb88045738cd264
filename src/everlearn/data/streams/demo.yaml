description: Three support desk tasks, model-written, that ship with everlearn
tasks:
  - name: billing
    train: ../demo/billing.csv
    test: ../demo/billing-test.csv
  - name: shipping
    train: ../demo/shipping.csv
    test: ../demo/shipping-test.csv
  - name: account
    train: ../demo/account.csv
    test: ../demo/account-test.csv
